"""The root Config: every section validated, every rule applied, and frozen."""

import importlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    PrivateAttr,
    SerializeAsAny,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from launcher.errors import ConfigError, did_you_mean, nearest_choice
from launcher.families.describing import describe
from launcher.families.description import Description
from launcher.options.base import Items, PathText, Section
from launcher.options.checkpoint import CheckpointOptions
from launcher.options.choices import Choices
from launcher.options.dataset import DatasetOptions
from launcher.options.finetune import FinetuneOptions, finetune_options_class
from launcher.options.first_weights import WeightsSource, weights_source
from launcher.options.keys import Key, dotted_keys, own_keys, unfilled_keys
from launcher.options.logging import LoggingOptions
from launcher.options.model import ModelOptions, TokenizerOptions
from launcher.options.optimizer import OPTIMIZERS, OptimizerOptions
from launcher.options.parallel import ParallelOptions
from launcher.options.problems import describe_errors, suggest_key
from launcher.options.schedule import SCHEDULES, ScheduleOptions
from launcher.options.sweep import SweepOptions
from launcher.options.train import TrainOptions
from launcher.options.traits import (
    FREE_ON_RESUME,
    INCIDENTAL,
    NOT_AN_INPUT,
    PER_NODE,
    TRAINING_ONLY,
    InRun,
    Trait,
)
from launcher.options.values import Values, flatten, still_held
from launcher.rules import RULES
from launcher.rules.draft import Draft, RuleError
from launcher.rules.shorthand import spelled_out

# Sections that are a union, told apart by `name`. Plugins can add to them.
UNIONS: dict[str, Choices[Any]] = {"optimizer": OPTIMIZERS, "schedule": SCHEDULES}
# Validation contexts. See `Draft.is_stored` and `Draft.is_planned`.
STORED, PLANNED = "stored", "planned"


def _variable_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _check_variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or "\0" in value:
            raise ValueError(f"{name!r} cannot be an environment variable")
    return variables


Variables = Annotated[
    dict[str, Annotated[str, BeforeValidator(_variable_text)]], AfterValidator(_check_variables)
]


def _section(description: str) -> Any:
    # `_complete` supplies every section, so the factory is never called.
    return Field(default_factory=dict, description=description)


class Config(Section):
    """A whole run. Building one raises ConfigError with every problem that it has."""

    run_dir: Annotated[PathText | None, PER_NODE] = Field(
        None,
        description="The run's folder. Giving the same folder again resumes the run. null: a "
        "new folder under runs/.",
    )
    env: Annotated[Variables, PER_NODE] = Field(
        default_factory=dict, description="Variables set in every rank.", repr=False
    )
    plugins: Annotated[Items[str], FREE_ON_RESUME, NOT_AN_INPUT] = Field(
        (), description="Modules that every process imports."
    )
    optimizer: Annotated[SerializeAsAny[OptimizerOptions], TRAINING_ONLY, NOT_AN_INPUT] = _section(
        "The algorithm and its rate."
    )
    schedule: Annotated[SerializeAsAny[ScheduleOptions], TRAINING_ONLY, NOT_AN_INPUT] = _section(
        "How the rate changes over the run."
    )
    dataset: DatasetOptions = _section("The data.")
    finetune: SerializeAsAny[FinetuneOptions] = _section(
        "Training on conversations or preference pairs, and LoRA."
    )
    model: ModelOptions = _section("The model.")
    tokenizer: TokenizerOptions = _section("The tokenizer.")
    train: Annotated[TrainOptions, NOT_AN_INPUT] = _section("Length, batch, device and evaluation.")
    parallel: Annotated[ParallelOptions, FREE_ON_RESUME, NOT_AN_INPUT] = _section(
        "Ranks and layout."
    )
    checkpoint: Annotated[CheckpointOptions, TRAINING_ONLY] = _section("Saving and resuming.")
    logging: Annotated[LoggingOptions, INCIDENTAL, TRAINING_ONLY, NOT_AN_INPUT] = _section(
        "What is recorded."
    )
    megatron: Annotated[dict[str, JsonValue], NOT_AN_INPUT] = Field(
        default_factory=dict, description="Other fields of Megatron's TransformerConfig."
    )

    vars: Annotated[dict[str, JsonValue], INCIDENTAL, NOT_AN_INPUT] = Field(
        default_factory=dict, description="Your own variables, for ${vars.name} in other keys."
    )
    sweep: Annotated[SweepOptions, INCIDENTAL, TRAINING_ONLY, NOT_AN_INPUT] = _section(
        "How a sweep runs its jobs."
    )

    _warnings: tuple[str, ...] = PrivateAttr(())
    _implied: Values = PrivateAttr(default_factory=dict)

    @classmethod
    def restore(cls, values: Mapping[str, Any], implied: Mapping[str, Any]) -> Self:
        """A Config from another one's values, which alone would all count as typed."""
        config = cls(**values)
        config._implied = {**implied, **config._implied}
        return config

    @property
    def implied(self) -> Values:
        """The keys that nobody typed, with the values that their defaults or the rules gave.

        A key that has been given another value since, as by `model_copy`, counts as typed.
        """
        return still_held(self._implied, self.model_dump(mode="json"))

    def with_warnings(self, warnings: Iterable[str]) -> Self:
        config = self.model_copy()
        config._warnings = (*self._warnings, *warnings)
        return config

    def on_device(self, device: str) -> Self:
        """With the defaults that depend on the device, which `train.device=auto` leaves open."""
        takes_one_row = (
            device == "cpu"
            and self.model.is_on_transformers
            and self.finetune.is_instruction_dataset
            and "train.micro_batch_size" in self.implied
        )
        if not takes_one_row:
            return self
        # There a shared row is slower than its samples one by one, and keeps more.
        train = self.train.model_copy(update={"micro_batch_size": 1})
        return self.model_copy(update={"train": train})

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the rules changed or could not check."""
        return self._warnings

    @property
    def description(self) -> Description:
        """The model's layers and tensors. Raises UserError while its vocabulary is unknown."""
        return describe(self.model, self.finetune.lora, self.megatron)

    @property
    def tokens_in_row(self) -> int:
        """The most that one row of a batch holds, where a preference pair is one row."""
        return self.dataset.seq_length * self.finetune.samples_in_row

    @property
    def may_have_users_layers(self) -> bool:
        return self.model.spec is not None or bool(self.plugins)

    @property
    def first_weights(self) -> WeightsSource:
        return weights_source(self.model, self.checkpoint)

    def __eq__(self, other: object) -> bool:
        # Warnings and implied keys tell how a config came about, not what it is.
        return isinstance(other, Config) and self.__dict__ == other.__dict__

    @model_validator(mode="wrap")
    @classmethod
    def _complete(cls, given: Any, freeze: Callable[[Any], Self], info: ValidationInfo) -> Self:
        if not isinstance(given, Mapping):
            return freeze(given)
        draft = _validate_sections(given := spelled_out(given))
        draft.is_stored, draft.is_planned = info.context == STORED, info.context == PLANNED
        draft.apply(RULES)
        if draft.problems:
            raise ConfigError(dict.fromkeys(draft.problems))
        config = freeze({name: getattr(draft, name) for name in cls.model_fields})
        if unfilled := list(unfilled_keys(config)):
            raise RuleError(f"no rule has filled {', '.join(unfilled)}")
        config._warnings = tuple(draft.warnings)
        config._implied = _implied_keys(given, config)
        return config


def section_class(name: str, values: Any = None) -> type[BaseModel] | None:
    """The class of a top-level key's `values`. None if it is no section, or an unknown choice."""
    if name == "finetune" and isinstance(values, Mapping):
        return finetune_options_class(values.get("name"))
    if name not in UNIONS:
        return own_keys(Config)[name].section
    choice = UNIONS[name].name_in(values)
    return UNIONS[name].classes.get(choice) if isinstance(choice, str) else None


def config_keys(values: Mapping[str, Any] | None = None) -> dict[str, Key]:
    """Every key by its dotted name, with those of the choices that `values` pick."""
    keys = dict(own_keys(Config))
    for name in Config.model_fields:
        if (section := section_class(name, (values or {}).get(name))) is not None:
            keys.update(dotted_keys(section, f"{name}."))
    return keys


def keys_with(trait: Trait, values: Mapping[str, Any] | None = None) -> list[str]:
    """The keys and sections that have `trait`. Test a key against them with `is_under`."""
    return [name for name, key in config_keys(values).items() if key.has(trait)]


def _implied_keys(given: Mapping[str, Any], config: Config) -> Values:
    sections = {
        name: value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value
        for name, value in given.items()
    }
    typed, values = flatten(sections), config.model_dump(mode="json")
    keys = config_keys(values)
    return {
        name: value
        for name, value in flatten(values).items()
        if name not in typed
        or (typed[name] != value and name in keys and keys[name].is_open(typed[name]))
    }


def _validate_sections(given: Mapping[str, Any]) -> Draft:
    problems: list[str] = []
    sections: dict[str, Any] = {}
    for name in Config.model_fields:
        value = given.get(name)
        if isinstance(value, BaseModel):
            unset = _run_defaults(type(value)).keys() - value.model_fields_set
            value = value.model_dump(exclude=unset)
        model = section_class(name, value)
        if name in UNIONS and model is None:
            choice, names = UNIONS[name].name_in(value), UNIONS[name].names()
            hint = did_you_mean(str(choice), names)
            problems.append(f"{name}.name: {choice!r} is not one of {', '.join(names)}.{hint}")
            continue
        try:
            sections[name] = _validate(name, model, value)
        except ValidationError as error:
            lines = describe_errors(error, name, model, list(config_keys(given)))
            problems += [_with_other_choices(line, name, model) for line in lines]
        if name == "plugins":
            problems += import_plugins(sections.get(name, ()))
    for name in given:
        if name not in Config.model_fields:
            problems.append(
                f"{name}: unknown key.{suggest_key(str(name), list(config_keys(given)))}"
            )
    return Draft(sections, problems)


def _run_defaults(section: type[BaseModel]) -> Values:
    return {name: key.default for name, key in own_keys(section).items() if key.trait(InRun)}


def _validate(name: str, model: type[BaseModel] | None, value: Any) -> Any:
    if model is not None:
        value = {} if value is None else value
        is_section = isinstance(value, Mapping)
        return model.model_validate({**_run_defaults(model), **value} if is_section else value)
    field = Config.model_fields[name]
    if value is None:
        return field.get_default(call_default_factory=True)
    adapter: TypeAdapter[Any] = TypeAdapter(field.rebuild_annotation(), config={"strict": True})
    return adapter.validate_python(value)


def _with_other_choices(line: str, section: str, model: type[BaseModel] | None) -> str:
    """For a key of another optimizer or schedule: say whose it is, and what this one takes."""
    match = re.match(rf"{section}\.(\w+): unknown key", line)
    if section not in UNIONS or model is None or match is None:
        return line
    classes, typed = UNIONS[section].classes, match[1]
    fields = {field for each in classes.values() for field in each.model_fields}
    # Only a very near name counts, so that the usual suggestion stands for any other.
    meant = typed if typed in fields else nearest_choice(typed, sorted(fields), cutoff=0.8)
    if meant is None or meant in model.model_fields:
        return line if meant is None else f"{match[0]}. Did you mean {section}.{meant}?"
    owners = [name for name, each in classes.items() if meant in each.model_fields]
    subject = "this" if meant == typed else f"unknown key. {section}.{meant}"
    return (
        f"{section}.{typed}: {subject} is a key of {section}={' or '.join(owners)}. "
        f"{model.model_fields['name'].default} takes {', '.join(model.model_fields)}."
    )


def import_plugins(modules: tuple[str, ...]) -> list[str]:
    problems = []
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            problems.append(f"plugins: importing {module} failed: {type(error).__name__}: {error}")
    return problems

"""The root Config: every section validated, every rule applied, and frozen."""

import importlib
import re
from collections.abc import Callable, Mapping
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
    model_validator,
)

from launcher.errors import ConfigError, did_you_mean
from launcher.families import Description, describe
from launcher.options.base import Items, PathText, Section
from launcher.options.dataset import DatasetOptions
from launcher.options.finetune import FinetuneOptions
from launcher.options.first_weights import WeightsSource, weights_source
from launcher.options.model import ModelOptions, TokenizerOptions
from launcher.options.optimizer import OptimizerOptions, optimizer_names, optimizer_options_class
from launcher.options.problems import describe_errors, full_keys, suggest_key
from launcher.options.run import CheckpointOptions, LoggingOptions, ParallelOptions, TrainOptions
from launcher.options.schedule import ScheduleOptions, schedule_names, schedule_options_class
from launcher.options.traits import unfilled_keys
from launcher.rules import RULES, Draft

# Sections that are a union, told apart by `name`. Plugins can add to them.
UNIONS: dict[str, tuple[str, Callable[[], Any], Callable[[str], type[BaseModel]]]] = {
    "optimizer": ("adamw", optimizer_names, optimizer_options_class),
    "schedule": ("cosine", schedule_names, schedule_options_class),
}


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

    run_dir: PathText | None = Field(
        None, description="The run's folder; the same one again resumes. null: new, under runs/."
    )
    env: Variables = Field(default_factory=dict, description="Variables set in every rank.")
    plugins: Items[str] = Field((), description="Modules that every process imports.")
    optimizer: SerializeAsAny[OptimizerOptions] = _section("The algorithm and its rate.")
    schedule: SerializeAsAny[ScheduleOptions] = _section("How the rate changes over the run.")
    dataset: DatasetOptions = _section("The data.")
    finetune: FinetuneOptions = _section("Training on conversations, and LoRA.")
    model: ModelOptions = _section("The model.")
    tokenizer: TokenizerOptions = _section("The tokenizer.")
    train: TrainOptions = _section("Length, batch, device and evaluation.")
    parallel: ParallelOptions = _section("Ranks and layout.")
    checkpoint: CheckpointOptions = _section("Saving and resuming.")
    logging: LoggingOptions = _section("What is recorded.")
    megatron: dict[str, JsonValue] = Field(
        default_factory=dict, description="Other fields of Megatron's TransformerConfig."
    )

    _warnings: tuple[str, ...] = PrivateAttr(())

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the rules changed or could not check."""
        return self._warnings

    @property
    def description(self) -> Description:
        """The model's layers and tensors. Raises UserError while its vocabulary is unknown."""
        return describe(self.model, self.finetune.lora, self.megatron)

    @property
    def first_weights(self) -> WeightsSource:
        return weights_source(self.model, self.checkpoint)

    def __eq__(self, other: object) -> bool:
        # Warnings tell how a config came about, not what it is.
        return isinstance(other, Config) and vars(self) == vars(other)

    @model_validator(mode="wrap")
    @classmethod
    def _complete(cls, given: Any, freeze: Callable[[Any], Self]) -> Self:
        if not isinstance(given, Mapping):
            return freeze(given)
        draft = _validate_sections(given)
        draft.apply(RULES)
        if draft.problems:
            raise ConfigError(dict.fromkeys(draft.problems))
        config = freeze({name: getattr(draft, name) for name in cls.model_fields})
        if unfilled := list(unfilled_keys(config)):
            raise RuntimeError(f"no rule has filled {', '.join(unfilled)}")
        config._warnings = tuple(draft.warnings)
        return config


def _validate_sections(given: Mapping[str, Any]) -> Draft:
    problems: list[str] = []
    sections: dict[str, Any] = {}
    for name in Config.model_fields:
        value = given.get(name)
        if isinstance(value, BaseModel):
            value = value.model_dump()
        model = _section_model(name, value, problems)
        if name in UNIONS and model is None:
            continue
        try:
            sections[name] = _validate(name, model, value)
        except ValidationError as error:
            lines = describe_errors(error, name, model, _valid_keys(given))
            problems += [_with_other_choices(line, name, model) for line in lines]
        if name == "plugins":
            problems += import_plugins(sections.get(name, ()))
    for name in given:
        if name not in Config.model_fields:
            problems.append(f"{name}: unknown key.{suggest_key(str(name), _valid_keys(given))}")
    return Draft(sections, problems)


def _validate(name: str, model: type[BaseModel] | None, value: Any) -> Any:
    if model is not None:
        return model.model_validate({} if value is None else value)
    field = Config.model_fields[name]
    if value is None:
        return field.get_default(call_default_factory=True)
    adapter: TypeAdapter[Any] = TypeAdapter(field.rebuild_annotation(), config={"strict": True})
    return adapter.validate_python(value)


def _section_model(name: str, value: Any, problems: list[str]) -> type[BaseModel] | None:
    if name not in UNIONS:
        model = Config.model_fields[name].annotation
        return model if isinstance(model, type) and issubclass(model, BaseModel) else None
    default, names, options_class = UNIONS[name]
    choice = value.get("name", default) if isinstance(value, Mapping) else default
    if choice in list(names()):
        return options_class(choice)
    hint = did_you_mean(str(choice), names())
    problems.append(f"{name}.name: {choice!r} is not one of {', '.join(names())}.{hint}")
    return None


def _valid_keys(given: Mapping[str, Any]) -> list[str]:
    keys = list(Config.model_fields)
    for name in Config.model_fields:
        if (model := _section_model(name, given.get(name), [])) is not None:
            keys += full_keys(model, f"{name}.")
    return keys


def _with_other_choices(line: str, section: str, model: type[BaseModel] | None) -> str:
    """For a key of another optimizer or schedule: say whose it is, and what this one takes."""
    match = re.match(rf"{section}\.(\w+): unknown key", line)
    if section not in UNIONS or model is None or match is None:
        return line
    _, names, options_class = UNIONS[section]
    owners = [name for name in names() if match[1] in options_class(name).model_fields]
    if not owners:
        return line
    return (
        f"{section}.{match[1]}: this is a key of {section}={' or '.join(owners)}. "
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

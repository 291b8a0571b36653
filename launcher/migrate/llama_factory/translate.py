"""From the file's text and overrides to a finished draft."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from launcher.errors import ConfigError, UserError, first_line
from launcher.files.yaml_text import parse_yaml
from launcher.migrate.draft import FlagOutcome, Migration
from launcher.migrate.llama_factory import data, method, training
from launcher.migrate.llama_factory.arguments import Arguments, fate_of
from launcher.migrate.secrets import Secrets
from launcher.migrate.shell.state import Unknowns
from launcher.options.values import get_key, with_keys
from launcher.schema import Config

SUFFIXES = (".yaml", ".yml")
# Only `plan` looks at files and the hub.
NOT_VALIDATED = (
    *("model.", "finetune.lora.adapter", "finetune.preference.reference"),
    "finetune.lora.skipped_parts",
    *("dataset.path", "dataset.val_path"),
)


def translate(text: str, path: Path, overrides: Sequence[str], devices: int | None) -> Migration:
    """`overrides` are NAME=VALUE, as llamafactory-cli takes them."""
    written = _read(text, path, overrides)
    if "evaluation_strategy" in written:  # its name until transformers 4.41
        written.setdefault("eval_strategy", written.pop("evaluation_strategy"))
    try:
        given = Arguments.model_validate(written)
    except ValidationError as error:
        problems = (f"{path}: {each['loc'][0]}: {each['msg']}" for each in error.errors())
        raise UserError("\n".join(problems)) from None

    draft = Migration(Unknowns(), flags=written)
    for name, value in written.items():
        if name in Arguments.model_fields:
            shown = f"{name}: {value}" if isinstance(value, str | int | float) else name
            draft.outcomes[name] = FlagOutcome(shown, "unneeded", "it has no effect in this run")
        else:  # Its value may be a secret.
            draft.outcomes[name] = FlagOutcome(name, *fate_of(name, value))
    # LLaMA-Factory is started in the root of its checkout, which mostly lies above the file.
    roots = [Path.cwd(), *path.absolute().parents]
    deepspeed = training.deepspeed_settings(given, roots)
    method.carry_method(draft, given, get_key(deepspeed or {}, "zero_optimization.stage") == 3)
    data.carry_sources(draft, given, roots)
    data.carry_rows(draft, given)
    training.carry_batch(draft, given, devices)
    training.carry_deepspeed(draft, given, deepspeed)
    training.carry_optimizer(draft, given)
    training.carry_schedule(draft, given)
    training.carry_output(draft, given)
    _validate(draft)
    Secrets([]).hide_in(draft)
    return draft


def _read(text: str, path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """With OmegaConf, as LLaMA-Factory does, so 1e-4 is a number and ${...} is text."""
    if odd := [each for each in overrides if "=" not in each]:
        raise UserError(f"{odd[0]}: write an argument of LLaMA-Factory as NAME=VALUE")

    def load(text: str) -> dict[str, Any]:
        try:
            values = OmegaConf.to_container(OmegaConf.create(text))
        except (OmegaConfBaseException, AssertionError) as error:
            raise UserError(f"{path}: {first_line(error) or 'it holds no arguments'}") from None
        return {str(k): v for k, v in values.items()} if isinstance(values, dict) else {}

    written = parse_yaml(text, path, load)
    for override in overrides:
        name, _, value = override.partition("=")
        written |= parse_yaml(f"{name}: {value}", Path(name), load)
    if not written.keys() & Arguments.model_fields.keys():
        raise UserError(f"{path} has no argument of LLaMA-Factory, such as model_name_or_path")
    return written


def _validate(draft: Migration) -> None:
    """Reports now what `plan` would refuse of any model."""
    values: dict[str, Any] = {f"{group}.name": choice for group, choice in draft.groups.items()}
    values |= {key: each for key, each in draft.values.items() if not key.startswith(NOT_VALIDATED)}
    sources = len(draft.values.get("dataset.weights", [1]))
    values |= {"model.name": "tiny", "dataset.path": [f"any{n}" for n in range(sources)]}
    if "dataset.val_path" in draft.values:
        values["dataset.val_path"] = "any"
    try:
        Config(**with_keys({}, values))
    except ConfigError as error:
        for problem in error.problems:
            key, _, detail = problem.removesuffix(".").partition(": ")
            draft.report("unsupported", key, detail)

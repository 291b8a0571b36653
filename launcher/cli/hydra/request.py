"""A command line as Hydra parses and composes it, and the result as plain values."""

import argparse
import copy
import re
from collections.abc import Iterator, Mapping
from itertools import permutations
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, setup_globals
from hydra.types import RunMode
from omegaconf import AnyNode, Container, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from launcher.cli.hydra.calc import calc
from launcher.cli.hydra.config_files import search_path
from launcher.cli.hydra.interpolation import limited_interpolation
from launcher.cli.hydra.loader import ConfigLoader, drop_added_defaults, fill_defaults
from launcher.cli.hydra.overrides import override_key, quote_override
from launcher.errors import ConfigError, UserError, did_you_mean
from launcher.options.traits import RUN_LENGTH
from launcher.options.values import Values, get_key, with_keys
from launcher.schema import keys_with

COMPOSING_FLAGS = ("overrides", "config_dir", "config_name", "config_path")


class Request:
    """A parsed command line, and the loader that composes it."""

    def __init__(self, arguments: list[str], base: Mapping[str, Any] | None = None) -> None:
        """`base`, such as a run's saved config, takes the place of the shipped defaults."""
        self.parser = get_args_parser()
        self.parser.prog, self.parser.usage = "python -m launcher", "%(prog)s [overrides] | --help"
        self.flags = _parse_flags(self.parser, arguments)
        self.config_name: str = self.flags.config_name or "config"
        first = self.flags.config_path
        file = Path(self.config_name).expanduser()
        if first is None and file.suffix in (".yaml", ".yml") and file.is_file():
            first, self.config_name = str(file.parent), file.name
        version.setbase("1.3")
        setup_globals()
        OmegaConf.register_new_resolver("calc", calc, replace=True)
        JobRuntime().set("name", "launcher")
        if base is not None:
            if self.flags.config_name is not None:
                raise UserError("--config-name: this command starts from the run's own config")
            self.config_name = "_saved_run_"
            ConfigStore.instance().store(self.config_name, _as_literal(base))
        self.loader = ConfigLoader(search_path(first, self.flags.config_dir))

    def refuse_other_flags(self) -> None:
        for name, value in vars(self.flags).items():
            if value and name not in COMPOSING_FLAGS:
                raise UserError(f"--{name.replace('_', '-')}: this command does not take it")

    @property
    def given_keys(self) -> list[str]:
        return [override_key(line) for line in self.flags.overrides]

    def quoted(self, sweep: bool = False) -> tuple[list[str], list[str]]:
        """The overrides that can be read, and a problem for each of the others."""
        overrides, problems = [], []
        for line in self.flags.overrides:
            try:
                overrides.append(quote_override(line, sweep))
            except UserError as error:
                problems.append(str(error))
        return overrides, problems

    def compose(self, mode: RunMode = RunMode.RUN) -> tuple[DictConfig, list[str]]:
        overrides, problems = self.quoted(sweep=mode == RunMode.MULTIRUN)
        try:
            composed, more = self.loader.compose(self.config_name, overrides, mode)
        except ConfigError as error:
            raise ConfigError([*problems, *error.problems]) from error
        return composed, [*problems, *more]

    def values(self) -> tuple[Values, list[str]]:
        composed, problems = self.compose()
        return resolve(composed, self.given_keys, problems), problems


def _parse_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        long_flags = [name[2:] for name in parser._option_string_actions if name[1] == "-"]
        hint = did_you_mean(flag[2:], long_flags, prefix="--")
        hint = hint or " Settings are written without dashes, as section.key=value."
        raise UserError(f"{flag}: no such flag.{hint}")
    if flags.experimental_rerun is not None:
        raise UserError("--experimental-rerun: it unpickles a file. Use `resume RUN_DIR`")
    return flags


def _as_literal(value: Any) -> Any:
    """A saved value is final: text that looks like an interpolation stays text."""
    if isinstance(value, Mapping):
        return {key: _as_literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@limited_interpolation()
def resolve(composed: DictConfig, given_keys: list[str], problems: list[str]) -> Values:
    """Plain values, less those that cannot be resolved, which are added to `problems`."""
    if "hydra" in composed:
        # Hydra reads its own settings later, where nothing counts the look-ups.
        _plain(composed.hydra, "hydra.", [])
    try:
        values = _plain(composed, "")
    except OmegaConfBaseException:
        # Only now pay for what interpolations may refer to: default values and ${hydra:...}.
        composed = copy.deepcopy(composed)
        fill_defaults(composed)
        if "hydra" in composed:
            HydraConfig.instance().set_config(composed)
        values = _plain(composed, "", problems)
    drop_added_defaults(composed, values)
    problems += _unused_variables(composed, given_keys)
    # A length on the command line replaces the other kind of length in a file.
    for given, other in permutations(keys_with(RUN_LENGTH), 2):
        if given in given_keys and other not in given_keys and get_key(values, given) is not None:
            values = with_keys(values, {other: None})
    return dict(values)


def _unused_variables(composed: DictConfig, given_keys: list[str]) -> Iterator[str]:
    """A variable that no key refers to is a typo, or was given to a run that is already made."""
    given = [key.split(".")[1] for key in given_keys if key.startswith("vars.")]
    if not given:
        return
    written = repr(OmegaConf.to_container(composed))
    used = set(re.findall(r"(?:[{:]\s*vars[.\[]|\$\{\.+)(\w+)", written))
    for name in given:
        if name not in used:
            hint = did_you_mean(name, used, "vars.")
            yield f"vars.{name}: no key refers to ${{vars.{name}}}.{hint}"


def _plain(node: Any, prefix: str, problems: list[str] | None = None) -> Any:
    if not isinstance(node, Container):
        return node
    assert isinstance(node, DictConfig | ListConfig)
    values = {}
    for name in range(len(node)) if isinstance(node, ListConfig) else node.keys():
        key = f"{prefix}{name!s}"
        if key == "hydra":
            continue
        child: Any = node._get_node(name)  # type: ignore[arg-type]
        # OmegaConf's own look-up would take most of the time of validating a sweep.
        if isinstance(child, AnyNode) and not (child._is_interpolation() or child._is_missing()):
            values[str(name)] = child._value()
            continue
        try:
            values[str(name)] = _plain(node[name], f"{key}.", problems)  # type: ignore[index]
        except OmegaConfBaseException as error:
            if problems is None:
                raise
            reason = str(error).splitlines()[0].rpartition("resolving interpolation: ")[2]
            if isinstance(error, MissingMandatoryValue):
                reason = f"a value is needed. Add {key}=..."
            problems.append(f"{key}: {reason}")
    return list(values.values()) if isinstance(node, ListConfig) else values

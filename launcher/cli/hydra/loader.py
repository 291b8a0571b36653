"""Hydra's config loader, changed so that the schema, not Hydra, decides which keys exist."""

import logging
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import ConfigAttributeError, OmegaConfBaseException
from pydantic import BaseModel

from launcher.cli.hydra.config_files import STILL_NEEDED, Repository, replace_values
from launcher.cli.hydra.interpolation import limited_interpolation
from launcher.errors import ConfigError, UserError, did_you_mean
from launcher.hiding import HIDDEN, private_variables
from launcher.options.keys import own_keys
from launcher.options.values import is_under
from launcher.schema import UNIONS, Config

GROUPS = ("optimizer", "schedule", "dataset", "finetune", "model", "experiment")
# Marks the nodes that `fill_defaults` has added.
ADDED_FLAG = "launcher_default"
PLUGIN_PACKAGES = {
    "joblib": "hydra-joblib-launcher",
    "optuna": "hydra-optuna-sweeper",
    "submitit": "hydra-submitit-launcher",
}

log = logging.getLogger(__name__)


class ConfigLoader(ConfigLoaderImpl):
    def __init__(self, search_path: ConfigSearchPath) -> None:
        self.config_search_path = search_path
        self.repository = Repository(search_path)
        self._problems: list[str] = []
        self._choices_without_file: dict[str, tuple[str, str]] = {}
        self._warned: set[str] = set()
        # Set when the config is composed only to be printed.
        self.hides_variables = False

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        config, problems = self.compose(config_name, overrides, run_mode)
        if problems:
            raise ConfigError(problems)
        fill_defaults(config)
        if self.hides_variables:
            _hide_variables(config)
        return config

    def compose(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode
    ) -> tuple[DictConfig, list[str]]:
        """The config without the overrides that are wrong, and what is wrong with those."""
        self._problems, self._choices_without_file = [], {}
        try:
            with limited_interpolation():
                config = super().load_configuration(config_name, overrides, run_mode)
        except (HydraException, OmegaConfBaseException, UserError, ValueError) as error:
            raise ConfigError([*self._problems, self._explain(error)]) from error
        replace_values(config, STILL_NEEDED, MISSING)
        for group, (name, problem) in self._choices_without_file.items():
            if config.get("plugins"):
                OmegaConf.update(config, f"{group}.name", name, force_add=True)
            else:
                self._problems.append(problem)
        # The launcher makes the folders and the logs. Hydra would write into a run's folder
        # before a resume is checked.
        config.hydra.output_subdir = None
        with open_dict(config.hydra):
            config.hydra.job_logging = {"root": None}
        return config, self._problems

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        parsed, repo = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        primary = repo.load_config(config_name) if config_name else None
        kept = []
        for override in parsed:
            key = override.key_or_group
            if override.is_sweep_override() or override.is_delete() or override.package:
                kept.append(override)
            elif repo.group_exists(key) and not isinstance(override.value(), dict):
                if self._adapt_choice(override, repo, primary, parsed):
                    kept.append(override)
            else:
                if not override.is_hydra_override():
                    override.type = OverrideType.FORCE_ADD
                kept.append(override)
        self._check_experiment(kept, repo)
        return kept, repo

    def _adapt_choice(
        self,
        override: Override,
        repo: CachingConfigRepository,
        primary: ConfigResult | None,
        others: list[Override],
    ) -> bool:
        """Make `group=choice` and `+group=choice` both work. False drops the override."""
        group, choice = override.key_or_group, override.value()
        if group in ("finetune", "experiment") and _means_none(choice):
            if group == "experiment":
                return False
            choice = override._value = "none"
        elif isinstance(choice, int | float):
            choice = override._value = override.get_value_string()
        exists = True
        for name in choice if isinstance(choice, list) else [choice]:
            if not (isinstance(name, str) and name and repo.config_exists(f"{group}/{name}")):
                exists, problem = False, _no_such_choice(group, name, repo.get_group_options(group))
                if group in (*UNIONS, "finetune") and isinstance(choice, str):
                    self._choices_without_file[group] = (choice, problem)
                else:
                    self._problems.append(problem)
        if primary is None or group.startswith("hydra/"):
            return exists
        is_listed = group in _listed_groups(primary, repo)
        if group not in GROUPS:
            is_listed = is_listed or group in _groups_of_choices(others, repo)
        elif not is_listed and isinstance(primary.config, DictConfig):
            # A file that stands alone, such as a saved config: the choice replaces its section.
            with open_dict(primary.config):
                primary.config.pop(group, None)
        override.type = OverrideType.CHANGE if is_listed else OverrideType.ADD
        if group in self._choices_without_file and is_listed:
            override.type, override._value = OverrideType.DEL, None
            return True
        return exists

    def _check_experiment(self, overrides: list[Override], repo: CachingConfigRepository) -> None:
        """An experiment's own keys are merged last, so they outlive a switch of their group."""
        picked = {o.key_or_group: o.value() for o in overrides if not o.is_delete()}
        name = picked.get("experiment")
        experiment = repo.load_config(f"experiment/{name}") if isinstance(name, str) else None
        if experiment is None:
            return
        sections: Any = OmegaConf.to_container(experiment.config)
        own = {getattr(d, "group", "").lstrip("/"): d for d in experiment.defaults_list or ()}
        for group in GROUPS:
            choice, section = picked.get(group), sections.get(group)
            if not isinstance(choice, str) or not isinstance(section, dict):
                continue
            if section.get("name", choice) != choice and f"{group}.name" not in picked:
                self._problems.append(
                    f"{group}: experiment {name} sets {group}.name, which would undo "
                    f"{group}={choice}. In its defaults write: override /{group}: {section['name']}"
                )
            elif group in UNIONS and getattr(own.get(group), "value", None) != choice:
                keys = [
                    f"{group}.{key}"
                    for key, value in section.items()
                    # A value that refers to the choice follows it.
                    if f"{group}.{key}" not in picked and f"${{{group}.name}}" not in str(value)
                ]
                warning = f"Experiment {name} sets {', '.join(keys)}, also under {group}={choice}."
                if keys and warning not in self._warned:
                    self._warned.add(warning)
                    log.warning("%s", warning)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            group, _, name = error.missing_cfg_file.rpartition("/")
            choices = self.repository.get_group_options(group)
            origin = re.match(r"In '(.*?)'", str(error))
            problem = _no_such_choice(group or "--config-name", name, choices)
            return f"{problem} (in the defaults of {origin[1]})" if origin else problem
        cause = error.__cause__ or error.__context__
        if isinstance(cause, ConfigAttributeError) and is_under(str(cause.full_key), ["hydra"]):
            return _no_such_hydra_key(cause)
        texts = [str(error), str(cause) if isinstance(cause, OmegaConfBaseException) else ""]
        if isinstance(error, UserError):
            del texts[1]
        lines = [line.strip() for text in texts for line in text.splitlines()]
        if any("recognition error at: '('" in line for line in lines):
            lines.append("Inside ${...}, parentheses need quotes: ${calc:'max(1, 2)'}")
        noise = ("object_type", "reference_type", "To append to your")
        return " ".join(line for line in lines if line and not line.startswith(noise))


def _no_such_hydra_key(error: ConfigAttributeError) -> str:
    section, _, name = str(error.full_key).rpartition(".")
    advice = did_you_mean(name, map(str, error.parent_node or ()), f"{section}.")
    if not advice and section in ("hydra.launcher", "hydra.sweeper"):
        advice = f" Each choice of {section.replace('.', '/')} has its own keys."
    return f"{error.full_key}: unknown key.{advice}"


def _hide_variables(config: DictConfig) -> None:
    for key in ("env", "hydra.job.env_set"):
        variables = OmegaConf.select(config, key, throw_on_resolution_failure=False)
        if isinstance(variables, DictConfig):
            written: Any = OmegaConf.to_container(variables)
            with read_write(variables):
                variables.update(dict.fromkeys(private_variables(written), HIDDEN))


def _means_none(choice: Any) -> bool:
    return choice is None or str(choice).lower() in ("none", "no", "off", "false")


def _no_such_choice(group: str, name: Any, choices: list[str]) -> str:
    choices = [choice for choice in choices if not choice.startswith("_")]
    hint = did_you_mean(str(name).lower(), choices)
    if group == "experiment":
        hint += " For your own file, DIR/experiment/NAME.yaml, add --config-dir DIR."
    for word, package in PLUGIN_PACKAGES.items():
        if group.startswith("hydra/") and word in str(name) and not any(word in c for c in choices):
            hint = f" It needs: pip install {package}"
    return f"{group}: there is no choice {name!r}. The choices are {', '.join(choices)}.{hint}"


def _listed_groups(config: ConfigResult, repo: CachingConfigRepository) -> Iterator[str]:
    """The groups in a file's defaults, and in those of the files that it includes."""
    for default in config.defaults_list or ():
        if (group := getattr(default, "group", None)) is not None:
            yield group.lstrip("/")
        elif (path := getattr(default, "path", "_self_").lstrip("/")) != "_self_":
            included = repo.load_config(path)
            if included is not None and included is not config:
                yield from _listed_groups(included, repo)


def _groups_of_choices(overrides: list[Override], repo: CachingConfigRepository) -> Iterator[str]:
    """The groups that the files which are picked on the command line bring along."""
    for override in overrides:
        group, choice = override.key_or_group, override.value()
        if isinstance(choice, str) and repo.group_exists(group):
            picked = repo.config_exists(f"{group}/{choice}") and repo.load_config(
                f"{group}/{choice}"
            )
            for name in _listed_groups(picked, repo) if picked else ():
                yield from (name, f"{group}/{name}")


@cache
def _section_defaults(section: type[BaseModel]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, key in own_keys(section).items():
        if key.section is not None and key.is_section:
            values[name] = {} if name in UNIONS else _section_defaults(key.section)
        elif not key.field.is_required():
            values[name] = key.default
    return values


def _defaults(config: DictConfig) -> dict[str, Any]:
    defaults = dict(_section_defaults(Config))
    for group, union in UNIONS.items():
        section = config._get_node(group, validate_access=False)
        name = section._get_node("name", False) if isinstance(section, DictConfig) else None
        if str(name) in union.classes:
            chosen: type[BaseModel] = union.classes[str(name)]
            defaults[group] = _section_defaults(chosen)
    return defaults


def fill_defaults(config: DictConfig) -> None:
    """Add the keys that no file sets, for --cfg, tab completion and interpolations to see."""
    _fill(config, _defaults(config))


def _fill(node: DictConfig, defaults: dict[str, Any]) -> None:
    present = set(node.keys())
    with open_dict(node):
        for key, default in defaults.items():
            if key not in present:
                node[key] = default
                _child(node, key)._set_flag(ADDED_FLAG, True)
            elif isinstance(default, dict) and isinstance(child := node._get_node(key), DictConfig):
                _fill(child, default)


def drop_added_defaults(config: DictConfig, values: dict[str, Any]) -> None:
    """Take what `fill_defaults` added out of the config's plain `values`: nobody typed it."""
    _drop(config, _defaults(config), values)


def _drop(node: DictConfig, defaults: dict[str, Any], values: dict[str, Any]) -> None:
    for key in defaults.keys() & values.keys():
        child = _child(node, key)
        # A callback may have changed the value since.
        if child._get_flag(ADDED_FLAG) and values[key] == defaults[key]:
            del values[key]
        elif isinstance(child, DictConfig) and all(
            isinstance(v[key], dict) for v in (defaults, values)
        ):
            _drop(child, defaults[key], values[key])


def _child(node: DictConfig, key: str) -> Any:
    return node._get_node(key, validate_access=False)

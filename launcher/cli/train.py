"""Training, sweeping, and Hydra's own flags: everything that names no command."""

import logging

from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from launcher.cli.compose import validate
from launcher.cli.hydra.overrides import parse_override
from launcher.cli.hydra.request import Request, resolve
from launcher.cli.hydra.show import show
from launcher.errors import ConfigError, UserError
from launcher.launch.cluster import place
from launcher.options.values import Values, get_key
from launcher.schema import Config, config_keys

HYDRA_DEFAULT_RUN_DIR = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"


def main(arguments: list[str]) -> int:
    request = Request(arguments)
    flags = request.flags
    modes = (flags.run, flags.multirun, flags.cfg, flags.info, flags.shell_completion)
    if sum(map(bool, modes)) > 1:
        raise UserError("give only one of --run, --multirun, --cfg, --info and --shell-completion")
    if (flags.resolve or flags.package) and not (flags.cfg or flags.help):
        raise UserError("--resolve and --package go with --cfg")
    if flags.shell_completion:
        from launcher.cli.hydra.completion import complete

        return complete(request)
    if flags.help or flags.hydra_help or flags.cfg or flags.info:
        show(request)
        return 0
    if not flags.multirun and not _files_ask_to_sweep(request):
        composed, problems = request.compose()
        if not _is_sweep(composed):
            return _train(request, composed, problems)
    from launcher.cli.hydra.sweep.running import sweep

    return sweep(request)


def _is_sweep(composed: DictConfig) -> bool:
    """Hydra would ignore a launcher or a sweeper without -m, and train here."""
    hydra = composed.hydra
    plugins = (OmegaConf.select(hydra, f"{part}._target_") for part in ("launcher", "sweeper"))
    is_plugin = any(str(target).startswith("hydra_plugins.") for target in plugins)
    options = OmegaConf.select(composed, "sweep", throw_on_resolution_failure=False)
    has_options = isinstance(options, DictConfig) and any(v for _, v in options.items_ex(False))
    return is_plugin or has_options or hydra.mode == RunMode.MULTIRUN


def _files_ask_to_sweep(request: Request) -> bool:
    """Several values on the line are an error, unless the config turns on sweeping."""
    overrides = map(parse_override, request.quoted(sweep=True)[0])
    if not any(override and override.is_sweep_override() for override in overrides):
        return False
    try:
        return _is_sweep(request.compose(RunMode.MULTIRUN)[0])
    except ConfigError:
        return False


def _validated(values: Values, problems: list[str], variables: dict[str, str]) -> Config:
    try:
        return validate(values, list(problems))
    except ConfigError as error:
        keys = ("checkpoint.init_from", "model.path")
        if problems or not any(problem.startswith(keys) for problem in error.problems):
            raise
        from launcher.launch.mirror_fetch import fetch_if_first_weights_are_gone

        try:
            with env_override(variables):
                is_fetched = fetch_if_first_weights_are_gone(values)
        except UserError as failure:
            raise ConfigError([*error.problems, str(failure)]) from None
        if not is_fetched:
            raise
    return validate(values, problems)


def _train(request: Request, composed: DictConfig, problems: list[str]) -> int:
    hydra = composed.hydra
    if hydra.job.chdir:
        problems.append("hydra.job.chdir: the launcher stays in the working directory.")
    if hydra.callbacks:
        problems.append("hydra.callbacks: they are called in sweeps only. Add -m.")
    if str(hydra.run._get_node("dir")) != HYDRA_DEFAULT_RUN_DIR:
        if OmegaConf.select(composed, "run_dir", throw_on_resolution_failure=False) is not None:
            problems.append("hydra.run.dir: run_dir is given too. Give one of them.")
        OmegaConf.update(composed, "run_dir", "${hydra:run.dir}", force_add=True)
    values = resolve(composed, request.given_keys, problems)
    given = [name for name, key in config_keys().items() if get_key(values, name) != key.default]
    values = place(values, given, problems)
    config = _validated(values, problems, dict(hydra.job.env_set))
    if hydra.verbose:
        logging.getLogger("launcher").setLevel(logging.DEBUG)
    from launcher.launch.start import train_from_command

    with env_override(dict(hydra.job.env_set)):
        return train_from_command(config)

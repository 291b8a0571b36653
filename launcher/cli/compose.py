"""From the command line to a validated Config, with every problem reported at once. No torch."""

from collections.abc import Callable
from functools import partial

from launcher.cli.hydra.request import Request
from launcher.errors import ConfigError
from launcher.options.values import Values, is_under
from launcher.schema import Config


def compose_config(arguments: list[str], context: str | None = None) -> Config:
    """Compose overrides, --config-dir, --config-name and --config-path, and validate them."""
    request = Request(arguments)
    request.refuse_other_flags()
    return validate(*request.values(), partial(Config.model_validate, context=context))


def validate(
    values: Values, problems: list[str], build: Callable[[Values], Config] = Config.model_validate
) -> Config:
    """The Config, or a ConfigError with the earlier `problems` and the schema's."""
    try:
        config = build(values)
    except ConfigError as error:
        raise ConfigError(_join_problems(problems, error.problems)) from None
    if problems:
        raise ConfigError(problems)
    return config


def _join_problems(earlier: list[str], later: list[str]) -> list[str]:
    """Leave out what merely follows from a key that could not be composed."""
    faulty = [problem.partition(":")[0] for problem in earlier]
    if "experiment" in faulty:
        later = [problem for problem in later if "unknown key" in problem]
    return [*earlier, *(line for line in later if not is_under(line.partition(":")[0], faulty))]

"""Hydra's --help, --cfg and --info."""

import io
import os
import sys
from contextlib import redirect_stdout

from hydra._internal.hydra import Hydra
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from launcher.cli.hydra.interpolation import limited_interpolation
from launcher.cli.hydra.request import Request
from launcher.cli.recipes import shipped_recipes
from launcher.errors import ConfigError, UserError
from launcher.hiding import shown_override, without_secrets

# Where conf/hydra/help/launcher.yaml has the list of recipes.
RECIPES_MARK = "<recipes>"


@limited_interpolation()
def show(request: Request) -> None:
    flags, name = request.flags, request.config_name
    request.loader.hides_variables = True
    flags.overrides = list(map(shown_override, flags.overrides))
    overrides, problems = request.quoted()
    if problems:
        raise ConfigError(problems)
    hydra = Hydra(task_name="launcher", config_loader=request.loader)
    flags.overrides = overrides
    # Hydra's help builds its examples from the program's name.
    sys.argv[0] = "python -m launcher" if sys.argv[0].endswith(".py") else sys.argv[0]
    try:
        with redirect_stdout(io.StringIO()) as text:
            if flags.help:
                hydra.app_help(name, request.parser, flags)
            elif flags.hydra_help:
                hydra.hydra_help(name, request.parser, flags)
            elif flags.cfg:
                if flags.resolve:
                    # Hydra's way to resolve copies lists without counting, so meet the limit first.
                    request.values()
                hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
            else:
                hydra.show_info(flags.info, name, overrides)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(str(error).split(os.linesep + "    object_type")[0]) from error
    shown = without_secrets(text.getvalue())
    print(shown.replace(RECIPES_MARK, _recipe_list()) if flags.help else shown, end="")


def _recipe_list() -> str:
    return "\n".join(f"  {each.name:<19}  {each.summary}" for each in shipped_recipes())

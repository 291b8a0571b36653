"""Tab completion: Hydra's, taught about `python -m launcher` and the commands."""

import logging
import os
import re
from contextlib import suppress
from itertools import pairwise

from hydra._internal.hydra import Hydra
from hydra.errors import HydraException
from hydra.plugins.completion_plugin import DefaultCompletionPlugin

from launcher.cli import COMMANDS
from launcher.cli.hydra.request import Request
from launcher.errors import UserError

PROGRAM = "megatron-launcher"
# Hydra's own script only knows `python FILE.py`.
BASH_SCRIPT = rf"""_launcher_completion() {{
    local line="${{COMP_LINE:0:COMP_POINT}}" program choice
    read -ra program <<< "$line"
    if [[ "${{program[0]}}" == *{PROGRAM} ]]; then
        program=("${{program[0]}}")
    elif [[ "${{program[*]:1:2}}" == "-m launcher" ]]; then
        program=("${{program[@]:0:3}}")
    else
        return
    fi
    # bash replaces only what follows the last = or : of a word.
    local word="${{line##* }}"
    local kept="${{word%"$2"}}"
    COMPREPLY=()
    while read -r choice; do
        COMPREPLY+=("${{choice#"$kept"}}")
    done < <(COMP_LINE="$line" "${{program[@]}}" -sc query=bash 2> /dev/null)
}}
complete -o nospace -o default -F _launcher_completion python python3 {PROGRAM}"""
OVERRIDES_COMMANDS = ("resume", "plan", "prepare", "preview", "eval")


def complete(request: Request) -> int:
    action, _, shell = "".join(request.flags.overrides[:1]).partition("=")
    if action == "query":
        print("\n".join(suggestions(os.environ.get("COMP_LINE", ""))))
    elif shell == "bash" and action == "install":
        print(BASH_SCRIPT)
    elif shell == "bash" and action == "uninstall":
        print(f"complete -r python python3 {PROGRAM}; unset -f _launcher_completion")
    else:
        try:
            hydra = Hydra(task_name="launcher", config_loader=request.loader)
            hydra.shell_completion(request.config_name, request.flags.overrides)
        except ValueError as error:
            raise UserError(f"--shell-completion: {error}") from error
    return 0


def suggestions(command_line: str) -> list[str]:
    logging.getLogger("launcher").setLevel(logging.ERROR)
    line = re.sub(r"^\s*(\S+\s+-m\s+launcher|\S+)\s*", "", command_line)
    *earlier, word = re.split(r"\s+", line)
    commands = [] if earlier else [name for name in COMMANDS if name.startswith(word)]
    if earlier and earlier[0] in COMMANDS and earlier[0] not in OVERRIDES_COMMANDS:
        return []
    flags: list[str] = []
    for flag, value in pairwise(earlier):
        if flag.startswith(("--config-", "-cd", "-cn", "-cp")):
            flags += [flag, value]
    words = [w for w in earlier if w in ("-m", "--multirun") or ("=" in w and w[0] != "-")]
    # A half-typed line is often wrong, and then there is nothing to suggest.
    with suppress(UserError, HydraException, SystemExit):
        request = Request([*flags, *words])
        overrides = request.quoted(sweep=request.flags.multirun)[0]
        query = " ".join([*(["-m"] if request.flags.multirun else []), *overrides, word])
        return commands + DefaultCompletionPlugin(request.loader)._query(request.config_name, query)
    return commands

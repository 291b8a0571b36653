"""From a script's text to a finished draft."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.errors import ConfigError, UserError
from launcher.migrate import table
from launcher.migrate.arguments import flag_name, read_arguments
from launcher.migrate.draft import Migration, Missing
from launcher.migrate.environment import carry_environment
from launcher.migrate.invocation import (
    Invocation,
    find_invocations,
    is_flag,
    other_programs,
    wrappers,
)
from launcher.migrate.rules import RULES
from launcher.migrate.rules.layout import is_loopback
from launcher.migrate.secrets import Secrets, assignments_in
from launcher.migrate.shell.reader import Script, read_flags, read_script
from launcher.migrate.shell.state import Unknowns
from launcher.options.values import with_keys
from launcher.schema import Config

_PLAIN_PROGRAMS = re.compile(r"(pretrain|posttrain|finetune)_(gpt2?|llama)(\.py)?")
_OTHER_MODELS = re.compile(r"bert|t5|mamba|retro|vlm|vision|vit|ict|hybrid|_rl|rlhf")
_PLAIN_WRAPPERS = ("nohup", "time", "exec", "env", "setsid", "srun")
_NOT_VALIDATED = (
    *("env.", "run_dir", "model.path", "tokenizer.", "dataset.cache_dir"),
    *("parallel.master_", "parallel.node_rank"),
    *("checkpoint.init_from", "finetune.preference.reference"),
)
# Without these the run computes the same, so one that is refused is left out.
_DISPENSABLE = (
    *("megatron.recompute_", "parallel.context_algorithm", "optimizer.offload"),
    "logging.profile",
)
_SLURM_OPTIONS = {
    "parallel.nnodes": ("--nodes[= ]", "-N ?"),
    "parallel.nproc": (r"--(?:gpus-per-node[= ]|gres[= ]gpu:)(?:\w+:)?", "--ntasks-per-node[= ]"),
}


def translate(
    text: str,
    name: str,
    *,
    folder: Path | None = None,
    arguments: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    command_number: int | None = None,
) -> Migration:
    """`text` is a script or a bare list of flags. Nothing in it is run."""
    secrets = Secrets([*assignments_in(text), *(environment or {}).items()])
    lines = (line.strip() for line in text.split("\n"))
    try:
        if is_flag(next((line for line in lines if line and line[0] != "#"), "")):
            script = read_flags(text, name)
            invocations = [Invocation((), None, script.commands[0].words, script.commands[0])]
        else:
            script = read_script(text, name, folder, arguments, environment)
            invocations = find_invocations(script, name)
    except UserError as error:  # it may quote a line
        raise UserError(secrets.hidden_in(str(error))) from None
    if not 1 <= (command_number or 1) <= len(invocations) or command_number == 0:
        raise UserError(f"--command: {name} has {len(invocations)} training command(s)")
    invocation = invocations[(command_number or 1) - 1]

    draft = draft_of_defaults(script.unknowns)
    draft.notes += script.notes
    draft.has_unread_source = bool(script.unread_sources)
    _read_start(draft, script, invocation, secrets)
    read_arguments(draft, invocation.after)
    for rule in RULES:
        rule(draft)
    _account_for_the_rest(draft, script, invocation)
    if invocations[1:] and command_number is None:
        draft.report(
            "unsupported",
            f"{len(invocations)} different training commands",
            f"this is the first, at {invocation.command.place}. Pick one with --command N",
        )
    _validate(draft)
    secrets.hide_in(draft)
    return draft


def draft_of_defaults(unknowns: Unknowns) -> Migration:
    draft = Migration(unknowns)
    for row in table.rows():
        if row.key and row.default is not None:
            draft.set(row.key, row.default, comment="Megatron's default")
    return draft


def _read_start(draft: Migration, script: Script, invocation: Invocation, secrets: Secrets) -> None:
    """Everything before the program's name: variables, srun and torchrun."""
    outer, options = wrappers(invocation)
    assignments = [
        word.partition("=") for word in outer if re.match(r"[A-Za-z_][A-Za-z0-9_]*=", word)
    ]
    variables = invocation.command.environment | {name: value for name, _, value in assignments}
    carry_environment(draft, variables, invocation.command.words, secrets)
    # torchrun's own options come last, so they win over the variables.
    words = [
        word
        for name in ("MASTER_ADDR", "MASTER_PORT")
        if name in variables
        for word in (f"--{name.lower()}", variables[name])
    ]
    words += [word for word in options if word not in ("-m", "-u")]
    read_arguments(draft, words)

    programs = [posixpath.basename(word) for word in outer if "=" not in word]
    if script.slurm_options or "srun" in programs:
        srun_options = outer if "srun" in programs else ()
        _read_slurm(draft, " ".join([*script.slurm_options, *srun_options]))
    wrapper = next((word for word in programs if word not in _PLAIN_WRAPPERS), None)
    if wrapper is not None and "srun" not in programs:
        shown = draft.unknowns.show(wrapper)[:100]
        draft.report("harmless", shown, "it wrapped the command, and is left out with its options")


def _read_slurm(draft: Migration, options: str) -> None:
    """Slurm's counts stand in where torchrun's options give none, or take them from Slurm."""
    for key, patterns in _SLURM_OPTIONS.items():
        counts = (re.findall(rf"(?:^| ){start}([0-9]{{1,9}})\b", options) for start in patterns)
        found = next((found for found in counts if found), None)
        if found and not isinstance(draft.values.get(key), int):
            draft.set(key, int(found[-1]), comment="from the Slurm options")
    for key in ("parallel.node_rank", "parallel.master_addr", "parallel.master_port"):
        value = draft.values.get(key)
        if isinstance(value, Missing) or is_loopback(value) or key == "parallel.node_rank":
            draft.drop("srun supplies it", f"{key}.")
    draft.notes.append("Keep your #SBATCH lines, and start the launcher with srun")


def _account_for_the_rest(draft: Migration, script: Script, invocation: Invocation) -> None:
    program = draft.unknowns.show(posixpath.basename(invocation.program or ""))
    if program and not _PLAIN_PROGRAMS.fullmatch(program):
        if _OTHER_MODELS.search(program.replace("predict", "")):
            draft.report("unsupported", program, "only GPT-style models are trained")
        else:
            draft.notes.append(f"{program} was taken to do what pretrain_gpt.py does")
    for source in script.unread_sources:
        detail = "the file was not read. If it sets up the machine, source it before you launch"
        draft.report("assumed" if script.assumed_unset else "harmless", source, detail)
    for name in script.assumed_unset:
        detail = "taken as unset, but a file that was not read may set it. Give --env NAME=VALUE"
        draft.report("assumed", f"${name}", detail)
    for command in script.commands:
        if command is not invocation.command and is_flag(command.words[0]):
            flags = [word.partition("=")[0] for word in command.words if is_flag(word)]
            entries = [table.look_up(flag_name(flag)) for flag in flags]
            is_harmless = all(entry and entry.row.unneeded for entry in entries)
            draft.report(
                "harmless" if is_harmless else "unsupported",
                f"{command.place}: {draft.unknowns.show(' '.join(flags))[:1000]}",
                "bash never passed these on, so they are left out. Is a backslash missing above, "
                "or followed by a space or a comment?",
            )
    if others := other_programs(script) if invocation.before or invocation.program else []:
        draft.notes.append(
            f"The script also runs, and the config does not: {', '.join(others[:10])}"
        )


def _validate(draft: Migration) -> None:
    """Reports now what `plan` would refuse, without looking at any file or hub."""
    values: dict[str, Any] = {f"{group}.name": choice for group, choice in draft.groups.items()}
    values["model.name"] = "migrated" if "model.num_layers" in draft.values else "tiny"
    has_weights = "model.path" in draft.values or "checkpoint.init_from" in draft.values
    if has_weights and "model.num_layers" not in draft.values:
        return
    for key, value in (draft.values | draft.stand_ins).items():
        if isinstance(value, Missing) and key in ("dataset.path", "dataset.val_path"):
            values[key] = "unknown"
        elif key.startswith(_NOT_VALIDATED):
            continue
        elif isinstance(value, Missing) or (
            key.startswith(("model.num_", "model.moe.", "parallel.")) and _is_huge(value)
        ):
            # An open number would cause false alarms, and a huge one a long search for divisors.
            return
        else:
            values[key] = value
    try:
        Config(**with_keys({}, values))
    except ConfigError as error:
        problems = [problem.removesuffix(".").partition(": ")[::2] for problem in error.problems]
        if any(_leave_out(draft, key, detail) for key, detail in problems):
            _validate(draft)
            return
        for key, detail in problems:
            draft.report("unsupported", key, detail)


def _leave_out(draft: Migration, refused_key: str, reason: str) -> bool:
    prefix = next((each for each in _DISPENSABLE if refused_key.startswith(each)), None)
    keys = [key for key in draft.values if prefix and key.startswith(prefix)]
    for key in keys:
        del draft.values[key]
        draft.account("harmless", f"{refused_key}: {reason}", *draft.origins.pop(key, []))
    return bool(keys)


def _is_huge(value: Any) -> bool:
    return isinstance(value, int) and value > 10**6

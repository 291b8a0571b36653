"""Reads a script's simple commands: built-ins take effect on our state, programs are listed."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tree_sitter import Node

from launcher.errors import UserError
from launcher.files.text import decode as decode_text
from launcher.migrate.shell import conditions, variables
from launcher.migrate.shell.control import Jump, Truth, Walker
from launcher.migrate.shell.expansion import calculate, expand_words
from launcher.migrate.shell.scanning import split_words
from launcher.migrate.shell.state import (
    MOST_CHARACTERS,
    Command,
    Context,
    Unknowns,
    Value,
    is_known,
)
from launcher.migrate.shell.syntax import (
    REDIRECTS,
    ScriptText,
    command_lines,
    parse,
    standard_input,
)

# These start nothing, and are taken to succeed.
_HARMLESS = (
    ":",
    "true",
    "echo",
    "printf",
    "cd",
    "pushd",
    "popd",
    "mkdir",
    "ulimit",
    "trap",
    "wait",
)
_SHELLS = ("bash", "sh", "zsh", "sbatch")


@dataclass(frozen=True)
class Script:
    """What a script would do."""

    commands: list[Command]
    unknowns: Unknowns
    notes: list[str]
    unread_sources: list[str]
    slurm_options: list[str]
    assumed_unset: tuple[str, ...] = ()


def read_start(path: Path) -> bytes:
    """Enough for `decode` to refuse a file that is too large."""
    with path.open("rb") as file:
        return file.read(MOST_CHARACTERS + 1)


def decode(data: bytes, name: str) -> str:
    """The text of a script, however its editor saved it."""
    if len(data) > MOST_CHARACTERS:
        raise UserError(f"{name}: over {MOST_CHARACTERS:,} bytes is too large for a launch script")
    text = decode_text(data, name, others=("gb18030", "cp1252"))
    if not is_known(text):
        raise UserError(f"{name}: this is not a text file")
    # A no-break space comes with flags that were copied from a web page.
    return re.sub(r"\r+\n?", "\n", text).replace("\xa0", " ")


def read_flags(text: str, name: str) -> Script:
    """A bare list of flags, on any number of lines."""
    context = Context(name)
    words = expand_words(context, split_words(context, re.sub(r"\\[ \t]+\n", "\n", text)))
    return Script([Command(tuple(words), {}, name)], context.unknowns, list(context.notes), [], [])


def read_script(
    text: str,
    name: str,
    folder: Path | None = None,
    arguments: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Script:
    """`source` reads files under `folder` only. The real environment is never looked at."""
    context = Context(name)
    if not is_known("".join([*arguments, *(environment or {}).values()])):
        raise UserError("the script's arguments and variables must be ordinary text")
    context.state.variables.update(environment or {})
    context.state.arguments = tuple(arguments) or None
    reader = _Reader(context, folder)
    try:
        reader.in_subshell(partial(reader.run_text, text, name))
    except RecursionError:
        raise context.error("the script nests or recurses too deeply to follow") from None
    slurm = " ".join(re.findall(r"(?m)^#SBATCH[ \t]+([^#\n]*)", text)).split()
    notes, assumed = list(context.notes), tuple(context.assumed_unset)
    return Script(reader.commands, context.unknowns, notes, context.unread_sources, slurm, assumed)


class _Reader(Walker):
    def __init__(self, context: Context, folder: Path | None) -> None:
        super().__init__(context)
        self.folder = folder
        self.commands: list[Command] = []
        self.functions: dict[str, tuple[ScriptText, Node]] = {}
        self.locals: list[dict[str, Value | None]] = []

    def run_text(self, text: str, name: str | None = None) -> Truth:
        """Runs a file's text, or (without a name) that of an `eval`."""
        context = self.context
        source = parse(context, text, name or context.file_name, None if name else context.line)
        return self._run_in(source, source.root.children)

    def _run_in(self, source: ScriptText, nodes: list[Node]) -> Truth:
        outer, self.source = getattr(self, "source", source), source
        try:
            return self.run_all(nodes)
        finally:
            self.source = outer

    def define_function(self, name: str, body: Node) -> None:
        self.functions[name] = (self.source, body)

    def run_simple(self, node: Node, redirects: list[Node], piped: str | None) -> Truth:
        inner = [child for child in node.children if child.type in REDIRECTS]
        given = standard_input(self.context, [*inner, *redirects])
        status: Truth = True
        for words in command_lines(self.context, node, redirects):
            status = self._run_line(words, piped if given is None else given)
        return status

    def _run_line(self, words: list[str], given: str | None) -> Truth:
        context = self.context
        count = next(
            (index for index, word in enumerate(words) if not variables.ASSIGNMENT.fullmatch(word)),
            len(words),
        )
        assignments, words = words[:count], words[count:]
        if words and words[0] in variables.DECLARATIONS:
            variables.declare(context, words, self.locals[-1] if self.locals else None)
            return True
        fields = expand_words(context, words)
        names = [re.split(r"[\[+=]", word)[0] for word in assignments] if fields else []
        saved = {name: context.state.variables.get(name) for name in names}
        newly_exported = [name for name in names if name not in context.state.exported]
        for word in assignments:
            variables.assign(context, word)
        context.state.exported.update(dict.fromkeys(names))
        try:
            return self._run_fields(fields, given) if fields else True
        finally:
            self._restore(saved)
            for name in newly_exported:
                context.state.exported.pop(name, None)

    def _restore(self, saved: dict[str, Value | None]) -> None:
        for name, value in saved.items():
            if value is None:
                self.context.state.variables.pop(name, None)
            else:
                self.context.state.variables[name] = value

    def _run_fields(self, fields: list[str], given: str | None) -> Truth:
        context, (program, *rest) = self.context, fields
        if program in self.functions:
            return self._call(*self.functions[program], rest)
        if program in ("cd", "pushd"):
            context.note("the script changes folder, so check each relative path")
        if program == "printf":
            variables.print_into(context, fields)
        if program in _HARMLESS or program == "false":
            return program != "false"
        if program in ("exit", "return", "break", "continue"):
            status = context.status if not rest else rest[0] == "0" if is_known(rest[0]) else None
            raise Jump(program, status)
        if program in ("test", "["):
            return conditions.decide(context, rest[: len(rest) - (program == "[")], double=False)
        if program in ("source", ".") and rest:
            return self._source(rest[0], rest[1:])
        if program == "eval":
            return self.run_text(" ".join(rest))
        if program == "let":
            values = [calculate(context, word) for word in rest] or [0]
            return None if values[-1] is None else values[-1] != 0
        if program == "getopts" and not context.state.arguments:
            return False
        if program in ("read", "mapfile", "readarray", "getopts"):
            variables.read(context, fields, given if program == "read" else None)
            return None
        if program == "unset":
            self._restore(dict.fromkeys(rest))
        elif program == "set":
            variables.set_options(context, fields)
            variables.set_arguments(context, fields)
        elif program == "shift":
            variables.shift(context, fields)
        else:
            return self._start(fields, given)
        return True

    def _start(self, fields: list[str], given: str | None) -> Truth:
        """Lists a program. A shell that is handed text, as under `srun bash -c`, is followed."""
        for index, word in enumerate(fields):
            if posixpath.basename(word) in _SHELLS:
                options = fields[index + 1 : index + 5]
                flag = next((o for o in options if re.fullmatch(r"-[a-z]*c|--wrap", o)), None)
                if flag or given is not None:
                    text = "".join(fields[fields.index(flag, index) + 1 :][:1]) if flag else given
                    self.in_subshell(partial(self.run_text, text or ""))
                    return None
        self.context.spend(len(fields) / 10)
        environment = variables.environment(self.context)
        self.commands.append(Command(tuple(fields), environment, self.context.place))
        return None

    def _call(self, source: ScriptText, body: Node, arguments: list[str]) -> Truth:
        context = self.context
        outer = context.state.arguments, context.state.shifted
        context.state.arguments, context.state.shifted = tuple(arguments), 0
        self.locals.append({})
        status: Truth = None
        try:
            with self.catching("return") as caught:
                status = self._run_in(source, [body])
        finally:
            self._restore(self.locals.pop())
            context.state.arguments, context.state.shifted = outer
        return caught[0].status if caught else status

    def _source(self, word: str, arguments: list[str]) -> Truth:
        context = self.context
        shown = context.unknowns.show(word)
        if (found := self._read_beside(word)) is None:
            context.unread_sources.append(f"{context.place}: source {shown}")
            return True
        name, data = found
        context.note(f"source {shown}: read {name} from the script's folder")
        outer = context.state.arguments
        context.state.arguments = tuple(arguments) or outer
        with self.catching("return"):
            self.run_text(decode(data, name), name)
        if arguments:
            context.state.arguments = outer
        return True

    def _read_beside(self, word: str) -> tuple[str, bytes] | None:
        """The name and content of a file under the script's folder."""
        start = self.context.unknowns.whole(word[:1])
        if start and re.search(r"dirname|\$\{0%|BASH_SOURCE", start.source):
            word = "." + word[1:] if ".." not in start.source else word
        if self.folder is None or not is_known(word):
            return None
        with suppress(OSError, RuntimeError):
            folder = self.folder.resolve()
            for path in ((folder / word).resolve(), Path(word).resolve()):
                if path.is_relative_to(folder) and path.is_file():
                    return path.name, read_start(path)
        return None

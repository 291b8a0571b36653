"""Parses a script with tree-sitter, and reads simple commands out of the tree."""

import re
import time
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from launcher.errors import UserError
from launcher.migrate.shell.expansion import expand_heredoc, expand_text
from launcher.migrate.shell.scanning import split_lines, split_words
from launcher.migrate.shell.state import NAME, Context

MOST_PARSING_SECONDS = 5.0
REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
# These are read from their text, so it doesn't matter if the parser stumbles inside them.
_READ_AS_TEXT = (
    "string",
    "expansion",
    "command_substitution",
    "arithmetic_expansion",
    "test_command",
    "heredoc_body",
    "array",
)
_PLACEHOLDER = re.compile(rf"(?m)^([ \t]*(?:export )?{NAME}=)(<[^<>()\n]{{1,200}}>)")
_ASSIGNMENT_LINE = re.compile(rf"(?m)^([ \t]*{NAME}=[\w./$]* +{NAME}=[\w./$= ]*)$")


@dataclass(frozen=True)
class ScriptText:
    """A parsed file, or the text of an `eval`, which keeps the line of the `eval`."""

    name: str
    root: Node
    fixed_line: int | None = None


def _to_ascii(text: str) -> bytes:
    """The grammar's scanner hands characters to C's isdigit, which can crash outside ASCII."""
    return re.sub(r"[^\0-\x7f]|U(?=q_)", lambda match: f"Uq_{ord(match[0]):06x}", text).encode()


def _from_ascii(data: bytes | bytearray) -> str:
    return re.sub(
        r"Uq_((?:0[0-9a-f]|10)[0-9a-f]{4})", lambda match: chr(int(match[1], 16)), data.decode()
    )


def text_of(node: Node | None, before: Node | None = None) -> str:
    """A node's text, or the part of it that comes before one of its children."""
    if node is None:
        return ""
    return _from_ascii(
        (node.text or b"")[: before.start_byte - node.start_byte if before else None]
    )


def parse(context: Context, text: str, name: str, fixed_line: int | None = None) -> ScriptText:
    context.spend(len(text) / 20)
    # Megatron's examples ship with lines such as DATA_PATH=<Specify path>.
    text = _PLACEHOLDER.sub(lambda match: match[1] + context.computed(match[2]), text)
    # The grammar misses the closing backtick of `# a comment inside a continued command`.
    text = re.sub(r"(?<=\s)`[ \t]?#[^`\n]{0,300}`", "", text)
    root = _tree(text, name)
    broken = _first_error(root)
    if broken is None:
        return ScriptText(name, root, fixed_line)
    # The grammar joins a line of several assignments to the next, which may be a keyword.
    retry = _tree(_ASSIGNMENT_LINE.sub(r"\1;", text), name)
    if _first_error(retry) is None:
        return ScriptText(name, retry, fixed_line)
    lines = text.rstrip().split("\n")
    row = min(broken.start_point.row, len(lines) - 1)
    context.file_name, context.line = name, fixed_line or row + 1
    line = context.unknowns.show(lines[row].strip())[:80]
    raise context.error(f"cannot read the shell syntax from {line!r} on. Is something left open?")


def _tree(text: str, name: str) -> Node:
    """The parser's recovery from errors takes quadratic time, so its input ends at a deadline."""
    data, deadline = _to_ascii(text + "\n"), time.process_time() + MOST_PARSING_SECONDS

    def read(offset: int, _point: object) -> bytes:
        return data[offset : offset + 1024] if time.process_time() < deadline else b""

    parser = Parser(Language(tree_sitter_bash.language()))
    parser.parse(read)
    if time.process_time() >= deadline:
        raise UserError(f"{name}: this is too far from shell syntax to read")
    # Nodes take their text from the parser's input, which must not run dry later.
    return parser.parse(data).root_node


def _first_error(root: Node) -> Node | None:
    pending = [root]
    while pending:
        node = pending.pop()
        if node.is_error or node.is_missing:
            # An error that spans the file starts with the statements that were fine.
            return next((child for child in node.children if not child.is_named), node)
        if node.has_error and node.type not in _READ_AS_TEXT:
            pending += reversed(node.children)
    return None


def command_lines(context: Context, node: Node, redirects: list[Node]) -> list[list[str]]:
    """A simple command's unexpanded words. The grammar may join several lines into one command."""
    text = bytearray(node.text or b"")
    inner = [child for child in node.children if child.type in REDIRECTS]
    for child in inner:
        start, end = child.start_byte - node.start_byte, child.end_byte - node.start_byte
        text[start:end] = b" " * (end - start)
    lines = split_lines(context, _from_ascii(text))
    for redirect in [*inner, *redirects] if lines else []:
        # The grammar takes the arguments that follow `> file` for further files.
        extra = redirect.children_by_field_name("destination")[1:]
        extra += redirect.children_by_field_name("argument")
        if extra:
            start, end = (
                n - redirect.start_byte for n in (extra[0].start_byte, extra[-1].end_byte)
            )
            lines[-1] += split_words(context, _from_ascii((redirect.text or b"")[start:end]))
    return lines


def standard_input(context: Context, redirects: list[Node]) -> str | None:
    """The text of a here-document or here-string among the redirections."""
    for redirect in redirects:
        if redirect.type == "herestring_redirect":
            return expand_text(context, text_of(redirect).partition("<<<")[2].strip())
        if redirect.type == "heredoc_redirect":
            parts = {child.type: text_of(child) for child in redirect.children}
            body = parts.get("heredoc_body", "")
            quoted = re.search(r"""['"\\]""", parts.get("heredoc_start", ""))
            return body if quoted else expand_heredoc(context, body)
    return None

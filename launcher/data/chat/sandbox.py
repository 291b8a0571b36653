"""Jinja as transformers sets it up for chat templates, with limits on time and size."""

import json
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from launcher.data.readers.records import MAX_ROW_CHARACTERS

MAX_CPU_SECONDS = 5
MAX_CHARACTERS = 2 * MAX_ROW_CHARACTERS
MAX_INTEGER_BITS = 4096


class LimitError(Exception):
    """A template ran too long or built too much. The message states the limit."""


class _GenerationTag(jinja2.ext.Extension):
    """Accepts {% generation %}. We find the answers ourselves, in templates without it too."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise LimitError(f"it builds a text beyond the limit of {MAX_CHARACTERS:,} characters")


def _limited_concat(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > MAX_CHARACTERS:
            _check_size(size)
    return "".join(kept)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})
    concat = staticmethod(_limited_concat)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > MAX_INTEGER_BITS:
                raise LimitError(f"it builds a number beyond the limit of {MAX_INTEGER_BITS} bits")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_size(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


class CompiledTemplate:
    """One compiled template, and the names that its source mentions."""

    def __init__(self, source: str) -> None:
        environment = _Environment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        # A filter that takes the context is never evaluated at compile time.
        within_limits = jinja2.pass_context(lambda _, value: self._within_limits(value))
        environment.filters |= {"tojson": _tojson, "within_limits": within_limits}
        environment.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": datetime.now().strftime,
        }
        self.start_clock()
        tree = environment.parse(source)
        self.variables = jinja2.meta.find_undeclared_variables(tree)
        self.fields = {node.attr for node in tree.find_all(nodes.Getattr)} | set(_texts_in(tree))
        self.roles = {
            role
            for comparison in tree.find_all(nodes.Compare)
            if _is_role(comparison.expr)
            for operand in comparison.ops
            for role in _texts_in(operand)
        }
        _add_limits(tree)
        self.template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]

    def start_clock(self) -> None:
        self.wall_deadline = time.monotonic() + MAX_CPU_SECONDS
        self.cpu_deadline = time.thread_time() + MAX_CPU_SECONDS

    def render(self, variables: dict[str, Any]) -> str:
        self.start_clock()
        return self.template.render(variables)

    def _within_limits(self, value: Any) -> Any:
        # The wall clock is the cheaper to read, but a busy machine must not count against us.
        if time.monotonic() > self.wall_deadline and time.thread_time() > self.cpu_deadline:
            raise LimitError(f"it runs beyond the limit of {MAX_CPU_SECONDS} s for a conversation")
        if isinstance(value, str | list | tuple):
            _check_size(len(value))
        return value


def _texts_in(tree: nodes.Node) -> Iterator[str]:
    return (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))


def _is_role(expression: nodes.Node) -> bool:
    return any(
        "role" in (getattr(node, key, None) for key in ("attr", "name", "value"))
        for node in (expression, *expression.find_all((nodes.Getattr, nodes.Name, nodes.Const)))
    )


def _add_limits(tree: nodes.Template) -> None:
    """Only loops, macros and assignments let a short template do much work."""

    def checked(value: nodes.Expr, line: int) -> nodes.Filter:
        return nodes.Filter(value, "within_limits", [], [], None, None, lineno=line)

    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Assign))):
        line = node.lineno
        if isinstance(node, nodes.Assign):
            node.node = checked(node.node, line)  # type: ignore[arg-type]
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(checked(nodes.Const(None), line), lineno=line))
            node.test = node.test and checked(node.test, line)  # type: ignore[arg-type]
        elif isinstance(node, nodes.Macro):
            values: list[nodes.Expr] = [nodes.Name(a.name, "load", lineno=line) for a in node.args]
            node.body[:0] = [
                nodes.ExprStmt(checked(value, line), lineno=line)
                for value in values or [nodes.Const(None)]
            ]

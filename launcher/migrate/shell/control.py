"""Follows a script's branches and loops. Where a test cannot be decided, it follows both ways."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tree_sitter import Node

from launcher.migrate.shell import conditions
from launcher.migrate.shell.expansion import (
    calculate,
    expand_pattern,
    expand_text,
    expand_words,
    matches,
)
from launcher.migrate.shell.scanning import split_once, split_words
from launcher.migrate.shell.state import Context, State
from launcher.migrate.shell.syntax import REDIRECTS, ScriptText, standard_input, text_of

Truth = bool | None
Action = Callable[[], Truth]
_SIMPLE = (
    "command",
    "variable_assignment",
    "variable_assignments",
    "declaration_command",
    "unset_command",
)


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, status: Truth = True) -> None:
        self.kind = kind
        self.status = status


def _succeed() -> Truth:
    return True


class Walker(ABC):
    """Every method that runs something returns whether it succeeds, or None if that is unknown."""

    source: ScriptText

    def __init__(self, context: Context) -> None:
        self.context = context
        # Jumps that only one side of an undecided branch took: kind, state and condition.
        self._maybe_jumped: list[tuple[str, State, str]] = []

    @abstractmethod
    def run_simple(self, node: Node, redirects: list[Node], piped: str | None) -> Truth: ...

    @abstractmethod
    def define_function(self, name: str, body: Node) -> None: ...

    def run_all(self, nodes: list[Node]) -> Truth:
        status: Truth = True
        for node in nodes:
            if node.is_named and node.type != "comment":
                status = self.context.status = self.run(node)
        return status

    def run(
        self, node: Node, redirects: list[Node] | None = None, piped: str | None = None
    ) -> Truth:
        context, redirects = self.context, redirects or []
        context.file_name = self.source.name
        context.line = self.source.fixed_line or node.start_point.row + 1
        parts = [child for child in node.named_children if child.type != "comment"]
        with context.nested():
            if node.type in _SIMPLE:
                return self.run_simple(node, redirects, piped)
            if node.type == "redirected_statement":
                return self._redirected(parts, redirects)
            if node.type == "list":
                is_and = any(child.type == "&&" for child in node.children)
                return self._and_or(node, is_and, partial(self.run, parts[0]), parts[-1], redirects)
            if node.type in ("pipeline", "subshell"):
                for part in parts if node.type == "pipeline" else []:
                    self.in_subshell(
                        partial(self.run, part, redirects * (part == parts[-1]), piped)
                    )
                if node.type == "subshell":
                    return self.in_subshell(partial(self.run_all, parts))
                return None
            if node.type == "negated_command":
                return conditions.negate(self.run(parts[0], redirects))
            if node.type == "function_definition":
                self.define_function(text_of(parts[0]), node.child_by_field_name("body") or node)
                return True
            if node.type == "if_statement":
                return self._if([node, *(p for p in parts if p.type.endswith("_clause"))])
            if node.type == "case_statement":
                subject = expand_text(context, text_of(node.child_by_field_name("value")))
                return self._case(subject, [part for part in parts if part.type == "case_item"])
            if node.type in ("for_statement", "c_style_for_statement", "while_statement"):
                return self._loop(node, parts[-1])
            if node.type == "test_command" or node.children[0].type == "((":
                return self._test(text_of(node))
            if node.type in ("compound_statement", "do_group"):
                return self.run_all(parts)
        raise context.error(f"cannot read {context.unknowns.show(text_of(node))[:60]!r}")

    def in_subshell(self, action: Action) -> Truth:
        outer, jumps = self.context.state, list(self._maybe_jumped)
        self.context.spend(len(outer.variables) / 100)
        self.context.state = outer.copy()
        try:
            return action()
        except Jump as jump:
            return jump.status
        finally:
            self.context.state, self._maybe_jumped = outer, jumps

    @contextmanager
    def catching(self, kind: str) -> Iterator[list[Jump]]:
        """Where jumps of one kind land. The list that it gives takes the jump, if one came."""
        first = len(self._maybe_jumped)
        caught: list[Jump] = []
        try:
            yield caught
        except Jump as jump:
            if jump.kind != kind:
                raise
            caught.append(jump)
        landed = [jump for jump in self._maybe_jumped[first:] if jump[0] == kind]
        self._maybe_jumped[first:] = [j for j in self._maybe_jumped[first:] if j[0] != kind]
        for _, state, condition in landed:
            self.context.state = self.context.merge(state, self.context.state, condition)

    def branch(self, test: Action, condition: str, then: Action, otherwise: Action) -> Truth:
        context = self.context
        context.assumed = False
        truth, assumed = test(), context.assumed
        likely, other = (then, otherwise) if truth is not False else (otherwise, then)
        if truth is not None and not assumed:
            return likely()
        context.spend(len(context.state.variables) / 100)
        start = context.state.copy()
        first = self._attempt(likely)
        # A script that stops for want of an argument is read as if it had been given one.
        if truth is not None and not (isinstance(first, Jump) and first.kind == "exit"):
            if isinstance(first, Jump):
                raise first
            return first
        after_first, context.state = context.state, start
        second = self._attempt(other)
        condition = "`" + " ".join(condition[:200].split())[:60] + "`"
        if isinstance(first, Jump) and isinstance(second, Jump) and first.kind == second.kind:
            context.state = context.merge(after_first, context.state, condition)
            raise Jump(first.kind, first.status if first.status == second.status else None)
        if isinstance(second, Jump) and (not isinstance(first, Jump) or second.kind == "exit"):
            first, second = second, first
            after_first, context.state = context.state, after_first
        if not isinstance(first, Jump):
            context.state = context.merge(after_first, context.state, condition)
            return first if first == second else None
        if first.kind != "exit":
            self._maybe_jumped.append((first.kind, after_first, condition))
        if isinstance(second, Jump):
            raise second
        return second

    @staticmethod
    def _attempt(action: Action) -> Truth | Jump:
        try:
            return action()
        except Jump as jump:
            return jump

    def _and_or(
        self, node: Node, is_and: bool, left: Action, right: Node, redirects: list[Node]
    ) -> Truth:
        def run_right() -> Truth:
            status = self.run(right, redirects)
            self.context.assumed |= assumed[0]
            return status

        def run_left() -> Truth:
            status = left()
            assumed[0] = self.context.assumed
            return status

        assumed = [False]
        condition = text_of(node, before=right)[:200].strip(" &|\\\n")
        if is_and:
            return self.branch(run_left, condition, run_right, lambda: False)
        return self.branch(run_left, condition, _succeed, run_right)

    def _redirected(self, parts: list[Node], outer: list[Node]) -> Truth:
        redirects = [part for part in parts if part.type in REDIRECTS] + outer
        if parts[0].type in REDIRECTS:
            return True
        run_body = partial(self.run, parts[0], redirects)
        # What follows `<<EOF` on its line lies inside the redirection's node.
        for redirect in [part for part in parts if part.type == "heredoc_redirect"]:
            if right := redirect.child_by_field_name("right"):
                is_and = any(child.type == "&&" for child in redirect.children)
                return self._and_or(redirect, is_and, run_body, right, [])
            for pipeline in [child for child in redirect.children if child.type == "pipeline"]:
                run_body()
                return self.run(pipeline, piped=standard_input(self.context, [redirect]))
        return run_body()

    def _test(self, text: str) -> Truth:
        if text.startswith("(("):
            value = calculate(self.context, text[2:-2])
            return None if value is None else value != 0
        words = split_words(self.context, text)[1:-1]
        if not text.startswith("[["):
            return conditions.decide(self.context, expand_words(self.context, words), double=False)
        spaced: list[str] = []
        for word in words:
            inner = word if spaced[-1:] == ["=~"] else word.lstrip("(")
            closing = max(inner.count(")") - inner.count("("), 0) * inner.endswith(")")
            spaced += ["("] * (len(word) - len(inner))
            spaced += [*filter(None, [inner[: len(inner) - closing]]), *[")"] * closing]
        return conditions.decide(self.context, spaced, double=True)

    def _if(self, clauses: list[Node]) -> Truth:
        if not clauses:
            return True
        nodes = [child for child in clauses[0].children if not child.type.endswith("_clause")]
        split = next((index for index, node in enumerate(nodes) if node.type == "then"), 0)
        with self.context.nested():
            return self.branch(
                partial(self.run_all, nodes[:split]),
                " ".join(text_of(node) for node in nodes[:split] if node.is_named),
                partial(self.run_all, nodes[split:]),
                partial(self._if, clauses[1:]),
            )

    def _case(self, subject: str, items: list[Node]) -> Truth:
        for index, item in enumerate(items):
            end = next((child for child in item.children if child.type == ")"), item)
            rest: str | None = text_of(item, before=end)
            found = []
            while rest is not None:
                word, rest = split_once(self.context, rest, "|")
                pattern = expand_pattern(self.context, word.strip(" \t\n\\").removeprefix("("))
                found.append(matches(self.context, subject, pattern))
            if (truth := conditions.any_of(found)) is not False:
                with self.context.nested():
                    return self.branch(
                        partial(conditions.any_of, [truth]),
                        f"case {subject}",
                        partial(self._case_body, subject, items[index:]),
                        partial(self._case, subject, items[index + 1 :]),
                    )
        return True

    def _case_body(self, subject: str, items: list[Node]) -> Truth:
        kinds = [child.type for child in items[0].children]
        status = self.run_all(items[0].children[kinds.index(")") :] if ")" in kinds else [])
        with self.context.nested():
            if ";&" in kinds and items[1:]:
                return self._case_body(subject, items[1:])
            return self._case(subject, items[1:]) if ";;&" in kinds else status

    def _loop(self, node: Node, body: Node) -> Truth:
        def run_body() -> Truth:
            with self.catching("continue"):
                self.run(body)
            return True

        header = text_of(node, before=body).strip("; \t\n")
        line, seen = self.context.line, None
        with self.catching("break"):
            for truth in self._rounds(node, header):
                self.context.line = line
                self.context.spend(1 + len(self.context.state.variables) / 100)
                if truth is None:
                    self.branch(lambda: None, header, run_body, _succeed)
                # A round that starts as the last one did would be repeated for ever.
                if not truth or (node.type != "for_statement" and self.context.state == seen):
                    break
                seen, undecided = self.context.state.copy(), len(self._maybe_jumped)
                run_body()
                # Nothing tells when an open-ended loop with an undecided `break` ends.
                if node.type == "while_statement" and len(self._maybe_jumped) > undecided:
                    break
        return True

    def _rounds(self, node: Node, header: str) -> Iterator[Truth]:
        """Sets up each round of a loop, and says whether it is run."""
        context = self.context
        if node.type == "while_statement":
            while True:
                truth = self.run_all(node.children_by_field_name("condition"))
                yield conditions.negate(truth) if header.startswith("until") else truth
        elif node.type == "c_style_for_statement":
            start, test, step, *_ = [*header.partition("((")[2][:-2].split(";"), "", ""]
            calculate(context, start)
            while True:
                yield self._test(f"(({test.strip() or 1}))")
                calculate(context, step)
        words = split_words(context, header)
        name = text_of(node.child_by_field_name("variable"))
        for value in expand_words(context, words[3:] if words[2:3] == ["in"] else ['"$@"']):
            unknown = context.unknowns.whole(value)
            if unknown is None or unknown.source not in ("$@", "$*"):
                context.store(name, value)
                yield True

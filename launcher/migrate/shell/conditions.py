"""`[ ... ]` and `[[ ... ]]`. None means that the answer cannot be known, as for any file test."""

import operator
import re

from launcher.migrate.shell import arithmetic
from launcher.migrate.shell.expansion import expand_pattern, expand_text, matches
from launcher.migrate.shell.state import Context, is_known

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC)


def negate(truth: bool | None) -> bool | None:
    return None if truth is None else not truth


def any_of(truths: list[bool | None]) -> bool | None:
    return True if True in truths else None if None in truths else False


def decide(context: Context, words: list[str], double: bool) -> bool | None:
    """The words of `[` are already expanded; those of `[[` (`double`) are not."""
    with context.nested():
        context.spend(len(words) / 10)
        if len(words) == 3 and words[1] in _BINARY:
            return _compare(context, words[0], words[1], words[2], double)
        either, both = ("||", "&&") if double else ("-o", "-a")
        if len(parts := _split(words, either)) > 1:
            return any_of([decide(context, part, double) for part in parts])
        if len(parts := _split(words, both)) > 1:
            return negate(any_of([negate(decide(context, part, double)) for part in parts]))
        if len(words) > 1 and words[0] == "!":
            return negate(decide(context, words[1:], double))
        if len(words) > 2 and (words[0], words[-1]) == ("(", ")"):
            return decide(context, words[1:-1], double)
        if not words:
            return False
        text = expand_text(context, words[-1]) if double else words[-1]
        if words[:-1] in ([], ["-n"]):
            return _has_text(context, text)
        if words[:-1] == ["-z"]:
            return negate(_has_text(context, text))
        if words[:-1] == ["-v"] and is_known(text):
            context.assumed |= text not in context.state.variables
            context.take_as_unset(text)
            return text in context.state.variables
        return None


def _split(words: list[str], separator: str) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    depth = 0
    for word in words:
        depth += (word == "(") - (word == ")")
        if word == separator and depth == 0 and parts[-1]:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def _has_text(context: Context, text: str) -> bool | None:
    unknowns = context.unknowns.within(text)
    if not unknowns or len(unknowns) < len(text):
        return bool(text)
    if any(unknown.kind == "computed" for unknown in unknowns):
        return None
    # The same reading as ${X:-default}: what the script doesn't set is absent.
    context.assumed = True
    for unknown in unknowns:
        context.take_as_unset(unknown.source.removeprefix("$"))
    return False


def _compare(context: Context, first: str, sign: str, second: str, double: bool) -> bool | None:
    left, right = (expand_text(context, word) if double else word for word in (first, second))
    if sign in ("=", "==", "!="):
        if not right:
            equal = negate(_has_text(context, left))
        elif double:
            equal = matches(context, left, expand_pattern(context, second))
        else:
            equal = left == right if is_known(left + right) else None
        return negate(equal) if sign == "!=" else equal
    if not is_known(left + right):
        return None
    if sign in _NUMERIC:
        if not double and not all(re.fullmatch(r"-?[0-9]{1,18}", n) for n in (left, right)):
            return False
        numbers = [arithmetic.evaluate(context, n) if double else int(n) for n in (left, right)]
        return None if None in numbers else bool(_NUMERIC[sign](*numbers))
    if sign == "=~":
        return right in left if second[0] in "\"'" else _search(left, right)
    return {"<": left < right, ">": left > right}.get(sign)


def _search(text: str, pattern: str) -> bool | None:
    """Only for expressions too plain to backtrack for long."""
    repeats = sum(pattern.count(sign) for sign in "*+?|")
    if len(text) > 100 or repeats > 2 or re.search(r"[{\\]|\)[*+]|\[[\[:]|\(\?|--|\|\|", pattern):
        return None
    try:
        return re.search(pattern, text) is not None
    except re.error:
        return None

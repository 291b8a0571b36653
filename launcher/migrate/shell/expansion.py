"""Expands words as bash does. What only a run could tell becomes an unknown."""

import fnmatch
import glob
import re
from typing import Literal, NamedTuple

from launcher.migrate.shell import arithmetic
from launcher.migrate.shell.scanning import (
    expand_braces,
    skip_bracket,
    skip_part,
    split_once,
)
from launcher.migrate.shell.state import NAME, Context, as_array, is_known

_SIMPLE = re.compile(rf"\$({NAME}|[0-9@*#?$!-])")
_PARAMETER = re.compile(rf"([#!]?)({NAME}|[0-9]{{1,4}}|[@*#?$!])")
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:")
_CAT_HEREDOC = re.compile(r"""(?s)\s*cat\s*<<-?\s*(['"]?)(\w+)\1[ \t]*\n(.*)\n\t*\2\s*""")
_FLAG_LINE = re.compile(r"(?m)^[ \t#]{0,40}--[a-z]")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


class WordPart(NamedTuple):
    """Part of a word. Only `expanded` text is split, and a `break` lies between array items."""

    text: str
    kind: Literal["quoted", "literal", "expanded", "break"]


_BREAK = WordPart(" ", "break")


def expand_words(context: Context, words: list[str]) -> list[str]:
    """The arguments that these words become."""
    fields: list[str] = []
    size = 0
    for word in words:
        for variant in expand_braces(context, word):
            pieces = _pieces(context, variant, quoted=False)
            size += sum(len(piece.text) for piece in pieces)
            context.check_size(size)
            fields += _split_fields(context, pieces)
    return fields


def expand_text(context: Context, word: str) -> str:
    """A word where nothing is split, as on the right of an assignment."""
    return "".join(piece.text for piece in _pieces(context, word, quoted=False))


def expand_heredoc(context: Context, body: str) -> str:
    return "".join(piece.text for piece in _pieces(context, body, quoted=True, heredoc=True))


def expand_pattern(context: Context, word: str) -> str:
    return "".join(
        glob.escape(piece.text) if piece.kind == "quoted" else piece.text.replace("[^", "[!")
        for piece in _pieces(context, word, quoted=False)
    )


def matches(context: Context, text: str, pattern: str) -> bool | None:
    if pattern == "*":
        return True
    if not is_known(text + pattern) or re.search(r"[?*+@!]\(|\[:", pattern):
        return None
    context.spend(1 + (len(text) + len(pattern)) * len(pattern) / 500)
    return fnmatch.fnmatchcase(text, pattern)


def calculate(context: Context, text: str) -> int | None:
    return arithmetic.evaluate(context, expand_heredoc(context, text).replace('"', ""))


def separators(context: Context) -> str:
    return as_array(context.state.variables.get("IFS", " \t\n")).items.get("0", "")[:100]


def _split_fields(context: Context, pieces: list[WordPart]) -> list[str]:
    ifs = separators(context)
    fields: list[str] = []
    current: list[str] = []
    for piece in pieces:
        if piece.kind not in ("expanded", "break"):
            current.append(piece.text)
            continue
        parts = re.split(f"([{re.escape(ifs)}])", piece.text) if ifs else [piece.text]
        context.spend(len(parts) / 20)
        for index, part in enumerate(["", " "] if piece.kind == "break" else parts):
            if index % 2 and (current or not part.isspace()):
                fields.append("".join(current))
                current = []
            elif index % 2 == 0 and part:
                current.append(part)
    return [*fields, "".join(current)] if current else fields


def _pieces(context: Context, text: str, quoted: bool, heredoc: bool = False) -> list[WordPart]:
    pieces: list[WordPart] = []
    position = size = 0
    is_flag_block = quoted and "\n" in text and "#" in text and _FLAG_LINE.search(text)
    plain = re.compile(r"""[^\\$`"'#]+""")
    with context.nested():
        while position < len(text):
            match = plain.match(text, position) or _SIMPLE.match(text, position)
            if match:
                end = match.end()
            elif is_flag_block and text[position] == "#" and text[position - 1].isspace():
                # bash would pass these words on, and Megatron would refuse them.
                position = (text + "\n").find("\n", position)
                context.spend(len(text) / 500)
                context.note("a # inside a quoted block of flags was read as a comment")
                continue
            else:
                end = skip_part(context, text, position, quoted)
            new = _part(context, text[position:end], quoted, heredoc)
            added = sum(len(piece.text) + 1 for piece in new)
            size += added
            context.check_size(size)
            context.spend(0.2 + added / 200 + len(new) / 20)
            pieces += new
            position = end
    return pieces


def _part(context: Context, part: str, quoted: bool, heredoc: bool) -> list[WordPart]:
    if len(part) == 1 or part[0] not in "\\$`\"'":
        return [WordPart(part, "quoted" if quoted else "literal")]
    if part[0] == "\\":
        if part[1] == "\n":
            return []
        kept = quoted and part[1] not in ("\\$`" if heredoc else '\\$`"')
        return [WordPart(part if kept else part[1], "quoted")]
    if part[0] == "'":
        return [WordPart(part[1:-1], "quoted")]
    if part[0] == '"':
        return (
            _pieces(context, part[1:-1], quoted=True) if part != '""' else [WordPart("", "quoted")]
        )
    if part.startswith("$'"):
        return [
            WordPart(re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[0]), part[2:-1]), "quoted")
        ]
    if part[0] == "`" or part[1] in "([":
        return [WordPart(_substitute(context, part), "quoted" if quoted else "expanded")]
    return _parameter(context, part[2:-1] if part[1] == "{" else part[1:], part, quoted)


def _substitute(context: Context, part: str) -> str:
    if part.startswith("$[") or (part.startswith("$((") and part.endswith("))")):
        value = calculate(context, part[2:-1] if part[1] == "[" else part[3:-2])
        return context.computed(part) if value is None else str(value)
    body = part[1:-1] if part[0] == "`" else part[2:-1]
    if body.lstrip().startswith("#") and "\n" not in body:
        return ""  # the usual way to put a comment inside a continued command
    context.spend(len(body) / 20)
    if len(body) < 20_000 and (heredoc := _CAT_HEREDOC.fullmatch(body)):
        return heredoc[3] if heredoc[1] else expand_heredoc(context, heredoc[3])
    return context.computed(part)


def _parameter(context: Context, body: str, source: str, quoted: bool) -> list[WordPart]:
    """`${body}`."""
    kind: Literal["quoted", "expanded"] = "quoted" if quoted else "expanded"
    unknown = [WordPart(context.computed(source), kind)]
    match = _PARAMETER.match(body)
    if match is None:
        return unknown
    prefix, name, rest, index = match[1], match[2], body[match.end() :], None
    if rest.startswith("["):
        end = skip_bracket(context, rest, 0)
        index, rest = rest[1 : end - 1], rest[end:]
    if prefix == "!" and index is None:
        name = "".join(_look_up(context, name, None) or [])
        if not re.fullmatch(rf"{NAME}|[0-9]{{1,4}}", name):
            return unknown
    many = name if name in ("@", "*") else index if index in ("@", "*") else None
    values = _look_up(context, name, index)
    operator = _OPERATOR.match(rest)
    if rest and operator is None:
        return unknown
    sign, operand = (operator[0], rest[operator.end() :]) if operator else ("", "")

    if sign[-1:] in ("-", "=", "+"):
        context.take_as_unset(name)
        absent = not values or (sign[0] == ":" and not any(values))
        if absent == (sign[-1] != "+"):
            if sign[-1] != "=":
                return _alternative(context, operand, quoted)
            values = ["".join(piece.text for piece in _alternative(context, operand, quoted))]
            context.store(name, values[0])
        elif sign[-1] == "+":
            values = [""]
    if values is None:
        if prefix == "#" or sign[-1:] not in ("", "?"):
            return unknown
        origin: Literal["variable", "argument"] = "argument"
        if re.fullmatch(NAME, name):
            origin = "variable"
        elif name.isdigit():
            name = str(int(name) + context.state.shifted)
        return [WordPart(context.unknowns.mark(origin, f"${name}"), kind)]
    if prefix == "!" and many:
        values = list(as_array(context.state.variables.get(name)).items)
    elif prefix == "#" or sign[-1:] not in ("", "-", "=", "+", "?"):
        changed = None
        if is_known("".join(values)):
            if prefix == "#":
                changed = [str(len(values) if many else len("".join(values)))]
            elif sign == ":" and many:
                changed = _slice(context, ["", *values] if many == name else values, operand)
            else:
                changed = _edit_all(context, values, sign, operand)
        if changed is None:
            return unknown
        values = changed
    if many == "*" and quoted:
        values = [separators(context)[:1].join(values)]
    return [piece for value in values for piece in (_BREAK, WordPart(value, kind))][1:]


def _alternative(context: Context, word: str, quoted: bool) -> list[WordPart]:
    if quoted:
        word = re.sub(r'\\.|"', lambda match: match[0] * (match[0] != '"'), word)
        return _pieces(context, word, quoted=True) or [WordPart("", "quoted")]
    return [
        WordPart(piece.text, "expanded") if piece.kind == "literal" else piece
        for piece in _pieces(context, word, quoted=False)
    ]


def _look_up(context: Context, name: str, index: str | None) -> list[str] | None:
    """A parameter's values, or None when the script doesn't set it."""
    arguments = context.state.arguments
    if name == "#":
        context.assumed |= arguments is None
        return [str(len(arguments or ()))]
    if name == "?" and context.status:
        return ["0"]
    if name in ("?", "$", "!", "-") or not name.strip("0"):
        return [context.computed(f"${name}")]
    if name in ("@", "*"):
        return None if arguments is None else list(arguments)
    if name.isdigit():
        return list((arguments or ())[int(name) - 1 : int(name)]) or None
    if name not in context.state.variables:
        return None
    array = as_array(context.state.variables[name])
    if index in ("@", "*"):
        return list(array.items.values())
    key = subscript(context, name, index or "0")
    if key in array.items:
        return [array.items[key]]
    if key is None or not is_known("".join(array.items.values())):
        return [context.computed(f"${{{name}[{index}]}}")]
    return None


def subscript(context: Context, name: str, index: str) -> str | None:
    array = as_array(context.state.variables.get(name))
    if array.associative:
        key = expand_text(context, index)
        return key if is_known(key) else None
    number = 0 if index == "0" else calculate(context, index)
    if number is None:
        return None
    return str(number + len(array.items) if number < 0 else number)


def _slice(context: Context, items: list[str], operand: str) -> list[str] | None:
    first, second = split_once(context, operand, ":")
    start = calculate(context, first)
    length = len(items) if second is None else calculate(context, second)
    if start is None or length is None:
        return None
    return items[start:][:length] if start >= -len(items) else []


def _edit_all(context: Context, values: list[str], sign: str, operand: str) -> list[str] | None:
    edited = [_edit(context, value, sign, operand) for value in values]
    return None if None in edited else [value or "" for value in edited]


def _edit(context: Context, value: str, sign: str, operand: str) -> str | None:
    """Slices, changes the case of, trims or replaces within one value."""
    context.spend(1 + len(value) / 50)
    if sign == ":":
        characters = _slice(context, list(value), operand)
        return None if characters is None else "".join(characters)
    if sign[0] in "^,":
        count = len(value) if len(sign) == 2 else 1
        start = value[:count].upper() if sign[0] == "^" else value[:count].lower()
        return None if operand else start + value[count:]
    word, replacement = split_once(context, operand, "/") if sign[0] == "/" else (operand, None)
    pattern, new = expand_pattern(context, word), expand_text(context, replacement or "")
    if matches(context, "", pattern) is None:
        return None
    growing, shrinking = range(len(value) + 1), range(len(value), -1, -1)
    if sign in ("#", "##", "/#"):
        ends = growing if sign == "#" else shrinking
        return next((new + value[e:] for e in ends if matches(context, value[:e], pattern)), value)
    if sign in ("%", "%%", "/%"):
        ends = shrinking if sign == "%" else growing
        return next((value[:e] + new for e in ends if matches(context, value[e:], pattern)), value)
    return _replace(context, value, pattern, new, everywhere=sign == "//") if pattern else value


def _replace(context: Context, value: str, pattern: str, new: str, everywhere: bool) -> str:
    if not re.search(r"[*?[]", pattern):
        context.check_size(len(new) * (value.count(pattern) if everywhere else 1))
        return value.replace(pattern, new, -1 if everywhere else 1)
    result, start = "", 0
    while start < len(value):
        longest = len(value) if "*" in pattern else min(len(value), start + len(pattern))
        ends = range(longest, start, -1)
        end = next((end for end in ends if matches(context, value[start:end], pattern)), None)
        if end is not None and not everywhere:
            return result + new + value[end:]
        result += value[start] if end is None else new
        context.check_size(len(result))
        start = end or start + 1
    return result

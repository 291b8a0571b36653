"""Finds where words and quoted parts end.

The parser gives the statements. Its view inside a word differs from bash's in several cases
(`$A/$B`, a continued line, `10#08`), so words are read from their text.
"""

import re

from launcher.migrate.shell.state import NAME, Context

_CLOSERS = {"(": ")", "{": "}", "[": "]", '"': '"', "`": "`"}
_HEREDOC = re.compile(r"""<<-?[ \t]*\\?(['"]?)(\w+)\1[^\n]*\n""")
_BRACES = re.compile(r"\{(?:(-?\d{1,9})\.\.(-?\d{1,9})(?:\.\.-?(\d{1,9}))?|([^{},]*,[^{}]*))\}")
_ARRAY_START = re.compile(NAME + r"\+?=")


def skip_part(context: Context, text: str, start: int, quoted: bool = False) -> int:
    """The end of the character, escape, quotation or substitution at `start`."""
    first, second = text[start], text[start + 1 : start + 2]
    if first == "\\":
        return min(start + 2, len(text))
    if first == "$" and second in ("(", "{", "["):
        return skip_bracket(context, text, start + 1)
    if first == "`" or (first == '"' and not quoted):
        return skip_bracket(context, text, start)
    if not quoted and (first == "'" or first + second == "$'"):
        pattern = r"'[^']*'" if first == "'" else r"(?s)\$'(?:[^'\\]|\\.)*'"
        match = re.compile(pattern).match(text, start)
        if match is None:
            raise context.error("a ' is never closed")
        return match.end()
    return start + 1


def skip_bracket(context: Context, text: str, start: int) -> int:
    """The position after whatever closes the bracket or quote at `start`."""
    opener, position = text[start], start + 1
    with context.nested():
        while position < len(text):
            character = text[position]
            if character == _CLOSERS[opener]:
                context.spend((position - start) / 50)
                return position + 1
            if opener == "`":
                position += 2 if character == "\\" else 1
            elif character == opener and opener in "([":
                position = skip_bracket(context, text, position)
            elif opener == "(" and character == "#" and text[position - 1].isspace():
                position = _line_end(text, position)
            elif opener == "(" and character == "<":
                position = _skip_heredoc(context, text, position)
            else:
                position = skip_part(context, text, position, quoted=opener == '"')
    raise context.error(f"a {opener} is never closed")


def _skip_heredoc(context: Context, text: str, start: int) -> int:
    header = _HEREDOC.match(text, start, start + 500)
    if header is None:
        return start + 1
    context.spend(len(text) / 500)
    end = re.compile(rf"(?m)^\t*{header[2]}\b").search(text, header.end())
    return end.end() if end else start + 1


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def split_lines(context: Context, text: str) -> list[list[str]]:
    """The unexpanded words of each line that is not continued, without comments."""
    context.spend(len(text) / 50)
    lines: list[list[str]] = [[]]
    position = 0
    while position < len(text):
        if text.startswith("\\\n", position):
            position += 2
        elif text[position] in " \t\n":
            if text[position] == "\n":
                lines.append([])
            position += 1
        elif text[position] == "#":
            position = _line_end(text, position)
        else:
            start = position
            while position < len(text) and text[position] not in " \t\n":
                if text[position] == "(" and _ARRAY_START.fullmatch(text[start:position][:200]):
                    position = skip_bracket(context, text, position)
                else:
                    position = skip_part(context, text, position)
            lines[-1].append(text[start:position])
    return [line for line in lines if line]


def split_words(context: Context, text: str) -> list[str]:
    return [word for line in split_lines(context, text) for word in line]


def split_once(context: Context, text: str, separator: str) -> tuple[str, str | None]:
    """Splits at the first separator outside quotes and substitutions."""
    position = 0
    while position < len(text):
        if text[position] == separator:
            return text[:position], text[position + 1 :]
        position = skip_part(context, text, position)
    return text, None


def expand_braces(context: Context, word: str) -> list[str]:
    """`a{1..3}` and `a{b,c}`, as the words that they stand for."""
    position = 0
    while "{" in word and position < len(word):
        if match := _BRACES.match(word, position, position + 2000):
            results = []
            with context.nested():
                for choice in _choices(context, match):
                    context.spend(len(word) / 20)
                    results += expand_braces(
                        context, word[:position] + choice + word[match.end() :]
                    )
            return results
        position = skip_part(context, word, position)
    return [word]


def _choices(context: Context, match: re.Match[str]) -> list[str]:
    if match[4] is not None:
        return match[4].split(",")
    first, last, step = int(match[1]), int(match[2]), int(match[3] or 1) or 1
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    context.spend(len(numbers))
    padded = any(re.match(r"-?0\d", end) for end in (match[1], match[2]))
    width = max(len(match[1]), len(match[2])) if padded else 0
    return [str(number).zfill(width) for number in numbers]

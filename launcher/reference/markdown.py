"""Markdown from text that was written for a terminal."""

import re
from collections.abc import Iterable, Sequence

# What is in backticks already, or a word with a sign of code: a flag, a key, an override or a path.
CODE = re.compile(
    r"`[^`]+`|'\S+=\S+'|\[\[ \]\]|\$\d|(?<!\S)--[\w-]*"
    r"|(?<![^\s(])(?=\S*?(?:[=_/]|[a-z]\.[a-zA-Z])|\.[a-z])[^\s()]*(?:[\w/]|=\.\.\.)"
)


def with_code(text: str) -> str:
    return CODE.sub(lambda match: f"`{match[0].strip('`')}`", text).replace("` `", " ")


def shell_block(lines: Iterable[str]) -> str:
    return "\n".join(["```sh", *lines, "```"])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in (header, *rows)
    )
    return "\n".join([first, "|---" * len(header) + "|", *others])

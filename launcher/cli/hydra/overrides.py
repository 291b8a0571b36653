"""Quotes override values for the user, so that a path is text whatever characters it holds."""

import os
import re
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from launcher.cli import COMMANDS
from launcher.errors import UserError, did_you_mean
from launcher.hiding import shown_override
from launcher.launch.keys import path_keys

NUMBER = r"\s*[\d.]+\s*"
# OmegaConf takes parentheses only in quotes.
FORMULA = re.compile(r"""\$\{calc:('?)((?:[^{}'"]|\{[^{}'"]*\})*)\1\}""")
# Commas that separate values: those outside quotes, brackets and interpolations.
LIST_ITEM = re.compile(r"""(?:^\s*'[^']*'|^\s*"[^"]*"|\$\{[^}]*\}|\[[^\]]*\]|\\.|[^,])*""")


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def parse_override(line: str) -> Override | None:
    try:
        return _parser().parse_override(line)
    except HydraException:
        return None


def override_key(line: str) -> str:
    return line.partition("=")[0].lstrip("+~").strip()


def quote_override(line: str, sweep: bool) -> str:
    """The override as Hydra's grammar needs it. Raises UserError if it is no override."""
    left, equals, value = line.partition("=")
    key = override_key(line)
    if not key or not (equals or line.startswith("~")):
        raise UserError(_not_an_override(line))
    if key in path_keys() or key.startswith("env."):
        line = f"{left}{equals}{_text_value(value, sweep)}" if equals else line
    elif formula := FORMULA.fullmatch(value):
        interpolation = f"${{calc:'{formula[2]}'}}"
        line = f'{left}="{interpolation}"'
    elif key == "dataset.split" and re.fullmatch(f"{NUMBER},{NUMBER},{NUMBER}", value):
        line = f"{left}=[{value}]"
    elif parse_override(line) is None and not re.match(r"""['"\[{]|\w+\(""", value):
        line = f"{left}={_text_value(value, sweep)}"
    is_hidden = shown_override(line) != line
    try:
        parsed = _parser().parse_override(line)
    except HydraException as error:
        if is_hidden:
            raise UserError(f"{key}: cannot read its value. Put that in single quotes.") from None
        reason = str(error).splitlines()[0]
        raise UserError(f"{key}: cannot read the override {left}={value} ({reason}).") from error
    if parsed.is_sweep_override() and not sweep:
        value = "a,b" if is_hidden else value
        as_list = f", or write [{value}] for a list" if "(" not in value else ""
        raise UserError(f"{key}: {value} is several values. Add -m to sweep over them{as_list}.")
    return line


def _not_an_override(word: str) -> str:
    hint = did_you_mean(word, COMMANDS)
    if word in COMMANDS:
        hint = " A command comes first on the line."
    elif word.endswith((".yaml", ".yml")):
        hint = f" To run that file, write --config-name {word}"
    elif word == "train":
        hint = " Training needs no command: leave it out."
    word = re.sub(r"^(\W*env\.\w+)\W.*", r"\1", word)  # The rest may be a secret.
    return f"{word}: neither a command nor an override, which is written key=value.{hint}"


def _split(value: str) -> list[str]:
    items = []
    while True:
        item = LIST_ITEM.match(value)[0]  # type: ignore[index]
        items.append(item.strip())
        if item == value:
            return items
        value = value[len(item) + 1 :]


def _text_value(value: str, sweep: bool) -> str:
    if value == "null" or (sweep and re.fullmatch(r"(choice|sort|shuffle)\(.*\)", value)):
        return value
    if os.path.exists(value) or "{{" in value or "{%" in value:
        return _quoted(value)
    if sweep and len(choices := _split(value)) > 1:
        return ",".join(_text_value(choice, sweep=False) for choice in choices)
    if re.fullmatch(r"\[.*\]", value):
        items = _split(value[1:-1]) if value[1:-1].strip() else []
        return f"[{','.join(_text_value(item, sweep=False) for item in items)}]"
    if "\\" in value or value.startswith(("'", '"')):
        # The user has already quoted or escaped it for Hydra.
        parsed = parse_override(f"key={value}")
        if parsed is not None and (parsed.is_sweep_override() or isinstance(parsed.value(), str)):
            return value
    return _quoted(value)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()

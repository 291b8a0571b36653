"""Assignments, and the built-in commands that set variables."""

import re

from launcher.migrate.shell.expansion import (
    expand_text,
    expand_words,
    separators,
    subscript,
)
from launcher.migrate.shell.scanning import split_words
from launcher.migrate.shell.state import NAME, Array, Context, Value, as_array, is_known

ASSIGNMENT = re.compile(rf"(?s)({NAME})(?:\[([^=]*)\])?(\+?)=(.*)")
DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")


def assign(context: Context, word: str) -> None:
    match = ASSIGNMENT.fullmatch(word)
    if match is None:
        raise context.error(f"cannot read the assignment {context.unknowns.show(word)[:60]!r}")
    name, index, appends, right = match.groups()
    old = context.state.variables.get(name)
    array = as_array(old)
    if right.startswith("(") and right.endswith(")"):
        items = dict(array.items) if appends else {}
        _fill(context, name, items, split_words(context, right[1:-1]))
        context.store(name, Array(items, array.associative))
        return
    text = expand_text(context, right)
    key = subscript(context, name, index or "0")
    if key is None:
        context.store(name, context.computed(word))
        return
    if appends:
        text = array.items.get(key, "") + text
    if index is None and not isinstance(old, Array):
        context.store(name, text)
        return
    items = array.items | {key: text}
    if not array.associative:
        items = dict(sorted(items.items(), key=lambda item: int(item[0])))
    context.store(name, Array(items, array.associative))


def _fill(context: Context, name: str, items: dict[str, str], words: list[str]) -> None:
    associative = as_array(context.state.variables.get(name)).associative
    position = 0 if associative else max(map(int, items), default=-1) + 1
    for word in words:
        keyed = re.fullmatch(r"(?s)\[([^=]*)\]=(.*)", word)
        if keyed and (key := subscript(context, name, keyed[1])) is not None:
            items[key] = expand_text(context, keyed[2])
            position = position if associative else int(key) + 1
            continue
        for field in expand_words(context, [word]):
            items[str(position)] = field
            position += 1


def declare(context: Context, words: list[str], saved: dict[str, Value | None] | None) -> None:
    """`export` and its kin. `saved` takes the outer values of a function's local variables."""
    options = "".join(word for word in words if word.startswith("-"))
    variables = context.state.variables
    for word in words[1:]:
        if word.startswith("-") or "f" in options:
            continue
        written = ASSIGNMENT.fullmatch(word)
        for text in [word] if written else expand_words(context, [word]):
            name, equals, value = text.partition("=")
            name = written[1] if written else name
            if not re.fullmatch(NAME, name):
                context.note(f"cannot tell what `{words[0]} {word[:80]}` sets, so it is left out")
                continue
            if saved is not None and words[0] not in ("export", "readonly") and "g" not in options:
                saved.setdefault(name, variables.get(name))
                if not equals:
                    variables[name] = ""
            if "A" in options or ("a" in options and name not in variables):
                variables[name] = Array({}, associative="A" in options)
            if written:
                assign(context, f"{name}=$(({value}))" if "i" in options else word)
            elif equals:
                context.store(name, value)
            if words[0] == "export" and "n" in options:
                context.state.exported.pop(name, None)
            elif words[0] == "export" or "x" in options:
                context.state.exported[name] = None


def read(context: Context, words: list[str], text: str | None) -> None:
    """`read`, from a here-document or here-string; from anything else the values are unknown."""
    names = [word for word in words[1:] if re.fullmatch(NAME, word)]
    options = "".join(word for word in words if word.startswith("-"))
    if text is None or not is_known(text) or not names:
        if text is not None and "d" in options and len(names) == 1:
            context.store(names[0], text.strip())
            return
        for name in names:
            context.store(name, context.computed(" ".join(words)))
        return
    text = text if "r" in options else text.replace("\\\n", "")
    text = (text if "d" in options else text.partition("\n")[0]).strip()
    ifs = re.escape(separators(context))
    pattern = f"[{ifs}]" + "+" * separators(context).isspace()
    if "a" in options:
        fields = re.split(pattern, text) if ifs else [text]
        context.store(names[0], Array({str(i): field for i, field in enumerate(fields) if text}))
        return
    fields = re.split(pattern, text, maxsplit=len(names) - 1) if ifs and names[1:] else [text]
    for name, field in zip(names, fields + [""] * len(names), strict=False):
        context.store(name, field)


def print_into(context: Context, words: list[str]) -> None:
    """`printf -v NAME`. The format is not followed, so the value is unknown."""
    if target := re.match(rf"-v ?({NAME})", " ".join(words[1:3])):
        context.store(target[1], context.computed(" ".join(words)))


def set_options(context: Context, words: list[str]) -> None:
    """Of `set`'s options, only `-a` (`-o allexport`) changes what a program is given."""
    rest = iter(words[1:])
    for word in rest:
        if not re.fullmatch("[-+][A-Za-z]+", word):
            return
        long_name = next(rest, "") if "o" in word else ""
        if "a" in word or long_name == "allexport":
            context.state.exports_all = word[0] == "-"


def set_arguments(context: Context, words: list[str]) -> None:
    """`set -- a b`, and `set a b`."""
    if "--" in words:
        context.state.arguments = tuple(words[words.index("--") + 1 :])
    elif words[1:] and not words[1].startswith(("-", "+")):
        context.state.arguments = tuple(words[1:])


def shift(context: Context, words: list[str]) -> None:
    count = int(words[1]) if words[1:] and re.fullmatch("[0-9]{1,4}", words[1]) else 1
    # Capped, so that a loop that shifts unknown arguments comes to rest.
    context.state.shifted = min(context.state.shifted + count, 30)
    if context.state.arguments is not None:
        context.state.arguments = context.state.arguments[count:]


def environment(context: Context) -> dict[str, str]:
    context.spend(len(context.state.exported) / 10)
    values = {name: context.state.variables.get(name) for name in context.state.exported}
    return {name: value for name, value in values.items() if isinstance(value, str)}

"""Flags that say which layers are of a kind: an interval, or a list such as `[0]*3+[1]*58`."""

import ast
from collections.abc import Callable

from launcher.migrate.draft import Migration, Missing, first_missing

MOST_LAYERS = 10_000


def layer_count(draft: Migration) -> int | Missing:
    layers = draft.values.get("model.num_layers")
    if isinstance(layers, int) and 0 < layers <= MOST_LAYERS:
        return layers
    return Missing("it depends on --num-layers")


def chosen_layers(
    draft: Migration, flag: str, is_chosen: Callable[[int, int], bool]
) -> list[bool] | Missing:
    """For an interval, `is_chosen(layer, interval)` decides, with layers numbered from 0."""
    text, layers = draft.flag(flag), layer_count(draft)
    if isinstance(layers, Missing) or isinstance(text, Missing):
        return first_missing(text, layers)
    try:
        pattern = _evaluate(ast.parse(str(text).strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pattern = 0
    if isinstance(pattern, int) and pattern:
        return [is_chosen(layer, pattern) for layer in range(layers)]
    if isinstance(pattern, list) and len(pattern) == layers and set(pattern) <= {0, 1}:
        return list(map(bool, pattern))
    reason = f"it is neither an interval nor a list of {layers} zeros and ones"
    draft.report("unsupported", f"--{flag} {str(text)[:80]}", reason)
    return Missing(f"was --{flag}")


def _evaluate(node: ast.expr) -> int | list[int]:
    """Megatron hands this text to `eval`. We take numbers, lists, + and * alone."""
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
        case ast.List(items):
            values = [value for value in map(_evaluate, items) if isinstance(value, int)]
            if len(values) == len(items):
                return values
        case ast.BinOp(left, operator, right):
            match _evaluate(left), operator, _evaluate(right):
                case list(first), ast.Add(), list(second):
                    return first + second
                case (list(part), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(part)):
                    if 0 <= max(len(part), 1) * times <= MOST_LAYERS:
                        return part * times
    raise ValueError


def shortest_period(items: list[str]) -> list[str]:
    """The shortest start of `items` that gives all of them when it repeats."""
    size = next(size for size in range(1, len(items) + 1) if items[size:] == items[:-size])
    return items[:size]

"""`${calc:...}`: arithmetic in a config. It reads Python's syntax, and runs no code."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from launcher.errors import shorten

LONGEST_TEXT = 500
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "round": lambda value: round(value),
    "ceil": math.ceil,
    "floor": math.floor,
    "sqrt": math.sqrt,
    "log2": math.log2,
}


def calc(*parts: object) -> float:
    """OmegaConf splits the text at its commas, unless that is in quotes."""
    text = ",".join(map(str, parts)).strip()
    try:
        if len(text) > LONGEST_TEXT:
            raise ValueError(f"it is longer than {LONGEST_TEXT} characters")
        if not math.isfinite(result := _value(ast.parse(text, mode="eval").body)):
            raise ValueError("the result is not finite")
    except (SyntaxError, ValueError, TypeError, ArithmeticError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ValueError(f"calc cannot work out {shorten(text)}: {reason}") from None
    return result


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            return value
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, ast.Pow(), right):
            return _power(_value(left), _value(right))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            return FUNCTIONS[name](*map(_value, arguments))
    raise ValueError(
        f"it takes numbers, + - * / // % ** and {', '.join(FUNCTIONS)}. "
        "Write a key as ${vars.name}"
    )


def _power(base: float, exponent: float) -> float:
    # In floats first, which overflow at once where whole numbers would grow for hours.
    rough = math.pow(base, exponent)
    return base**exponent if type(base) is type(exponent) is int and exponent >= 0 else rough

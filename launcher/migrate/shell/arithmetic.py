"""bash's arithmetic on 64-bit integers. None stands for a number that cannot be known."""

import operator
import re
from collections.abc import Callable

from launcher.migrate.shell.state import MARK, NAME, Context, as_array

_TOKEN = re.compile(
    rf"[0-9][0-9A-Za-z#]*|{NAME}|\+\+|--|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S"
)
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "|=", "^=")
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}


def _divide(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError("negative exponent")
    return pow(base, exponent, 2**64)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left - right * _divide(left, right),
    "**": _power,
    "<<": lambda left, right: left << right % 64,
    ">>": lambda left, right: left >> right % 64,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
}
_UNARY = {"-": ("-", 0), "+": ("+", 0), "!": ("==", 0), "~": ("^", -1)}


def _wrap(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def evaluate(context: Context, text: str) -> int | None:
    """The value of already expanded text; None too where bash would report an error."""
    context.spend(len(text) / 5)
    tokens = _TOKEN.findall(text)
    if not tokens:
        return 0
    try:
        parser = _Parser(context, tokens)
        value = parser.sequence()
        return None if parser.peek() else value
    except (ValueError, ZeroDivisionError):
        return None


class _Parser:
    def __init__(self, context: Context, tokens: list[str]) -> None:
        self.context = context
        self.tokens = tokens
        self.position = 0
        self.skipping = False  # inside the side of &&, || or ?: that is not taken

    def peek(self, ahead: int = 0) -> str:
        index = self.position + ahead
        return self.tokens[index] if index < len(self.tokens) else ""

    def take(self, expected: str | None = None) -> str:
        token = self.peek()
        if not token or expected not in (None, token):
            raise ValueError(token)
        self.position += 1
        return token

    def sequence(self) -> int | None:
        value = self.assignment()
        while self.peek() == ",":
            self.take()
            value = self.assignment()
        return value

    def assignment(self) -> int | None:
        with self.context.nested():
            if re.fullmatch(NAME, self.peek()) and self.peek(1) in _ASSIGNMENTS:
                name, sign = self.take(), self.take()[:-1]
                value = self.assignment()
                return self.write(name, self.apply(sign, self.read(name), value) if sign else value)
            condition = self.binary(0)
            if self.peek() != "?":
                return condition
            self.take()
            if_true = self.unless(condition == 0, self.sequence)
            self.take(":")
            if_false = self.unless(bool(condition), self.assignment)
            return None if condition is None else if_true if condition else if_false

    def unless(self, skip: bool, parse: Callable[..., int | None], *arguments: int) -> int | None:
        before, self.skipping = self.skipping, self.skipping or skip
        value = parse(*arguments)
        self.skipping = before
        return value

    def binary(self, lowest: int) -> int | None:
        with self.context.nested():
            left = self.unary()
            while _PRECEDENCE.get(self.peek(), -1) >= lowest:
                sign = self.take()
                settled = left is not None and sign == ("||" if left else "&&")
                right = self.unless(settled, self.binary, _PRECEDENCE[sign] + (sign != "**"))
                left = int(sign == "||") if settled else self.apply(sign, left, right)
            return left

    def unary(self) -> int | None:
        with self.context.nested():
            token = self.take()
            if token in ("++", "--"):
                if not re.fullmatch(NAME, self.peek()):
                    return self.unary()
                name = self.take()
                return self.write(name, self.apply(token[0], self.read(name), 1))
            if token in _UNARY:
                return self.apply(*_UNARY[token], self.unary())
            if token == "(":
                value = self.sequence()
                self.take(")")
                return value
            if MARK.match(token):
                return None
            return self.variable(token) if re.fullmatch(NAME, token) else _literal(token)

    def variable(self, name: str) -> int | None:
        if self.peek() == "[":
            self.take()
            index = self.sequence()
            self.take("]")
            return self.read(name, str(index))
        value = self.read(name)
        if self.peek() in ("++", "--"):
            self.write(name, self.apply(self.take()[0], value, 1))
        return value

    def apply(self, sign: str, left: int | None, right: int | None) -> int | None:
        if self.skipping or left is None or right is None:
            return None
        return _wrap(_BINARY[sign](left, right))

    def read(self, name: str, index: str = "0") -> int | None:
        text = as_array(self.context.state.variables.get(name)).items.get(index)
        return None if text is None or self.skipping else evaluate(self.context, text)

    def write(self, name: str, value: int | None) -> int | None:
        if not self.skipping:
            source = f"$(({' '.join(self.tokens[:50])}))"
            self.context.store(name, self.context.computed(source) if value is None else str(value))
        return value


def _literal(token: str) -> int:
    if not token.isascii():
        raise ValueError(token)
    if "#" in token:
        base, digits = token.split("#")
        return _wrap(int(digits, int(base[:3])))
    return _wrap(int(token, 16 if token[:2] in ("0x", "0X") else 8 if token[0] == "0" else 10))

"""The columns of `finetune.dataset_additional_keys`: numbers as numbers, text as token ids."""

import re
from decimal import Decimal

import numpy as np

from launcher.data.readers.fields import Fields, as_text
from launcher.data.readers.records import BadRow, plain_key, shorten
from launcher.data.tokenizer import Tokenizer

NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)
# A decimal comma, grouped thousands, a percentage or an amount.
LOCAL_NUMBER = re.compile(r"\s*[-+\u2212(]?[$€£]?\d[\d.,' \xa0\u202f]*[%$€£)]?\s*", re.ASCII)
LARGEST = float(np.finfo(np.float32).max)


class AdditionalColumns:
    """A column's first row decides whether it holds numbers or text."""

    def __init__(self, names: tuple[str, ...], tokenizer: Tokenizer) -> None:
        self.names = names
        self.tokenizer = tokenizer
        self.holds_numbers: dict[str, bool] = {}

    def read(self, fields: Fields) -> list[np.ndarray]:
        return [self._value(fields, name) for name in self.names]

    def _value(self, fields: Fields, name: str) -> np.ndarray:
        if plain_key(name) not in fields.values:
            raise BadRow("is missing, but finetune.dataset_additional_keys names it", name)
        value = fields.values[plain_key(name)]
        if fields.from_table and name not in self.holds_numbers and not value.strip():
            raise BadRow("is empty, so it is unclear whether the column holds numbers", name)
        spelled = isinstance(value, str) and self.holds_numbers.get(name, fields.from_table)
        if spelled and NUMBER.fullmatch(value):
            value = float(value)
        elif spelled and value.strip().lower() in ("true", "false"):
            value = value.strip().lower() == "true"
        elif spelled and LOCAL_NUMBER.fullmatch(value):
            raise BadRow(f"{shorten(value)} is ambiguous. Write numbers as in 1234.5", name)
        is_number = isinstance(value, int | float | Decimal)
        if not is_number:
            value = as_text(value, name)
        if not self.holds_numbers.setdefault(name, is_number):
            text = as_text(fields.values[plain_key(name)], name)
            return np.array(self.tokenizer.bare_backend.encode(text).ids, dtype=np.int32)
        if not is_number:
            raise BadRow(f"must be a number, as in the first row, not {shorten(value)}", name)
        if value != value or abs(value) > LARGEST:
            raise BadRow(f"must be a finite number, not {shorten(value)}", name)
        return np.array([value], dtype=np.float32)

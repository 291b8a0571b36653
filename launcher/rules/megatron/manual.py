"""The allow-list as a section of the config reference."""

import json

from launcher.rules.megatron.allowed import ALLOWED
from launcher.rules.megatron.field import MegatronField

INTRODUCTION = """\
The fields of Megatron's `TransformerConfig` that work with the built-in layers.
[Other Megatron settings](training.md#other-megatron-settings) explains the last two columns."""


def reference_section() -> str:
    header = [
        "| Key | Values | Default | Meaning | Needs | Changes the function |",
        "|---" * 6 + "|",
    ]
    table = "\n".join([*header, *map(_row, ALLOWED.values())])
    return f"## megatron\n\n{INTRODUCTION}\n\n{table}"


def _row(field: MegatronField) -> str:
    needs = [need.text for need in field.needs]
    if field.refines is not None:
        needs.append(f"megatron.{field.refines}")
    is_word = isinstance(field.default, str) and field.default
    default = field.default if is_word else json.dumps(field.default)
    cells = (f"`megatron.{field.name}`", field.values.text, f"`{default}`", field.meaning)
    return f"| {' | '.join((*cells, '; '.join(needs), field.changes.value))} |"

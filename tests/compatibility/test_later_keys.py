"""Adding a key takes its field and its use, and no list. What was stored without it still opens.

A copy of the launcher gets a few fields and no other edit, and `later_release.py` checks it.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# By file and class.
NEW_FIELDS = {
    ("train", "TrainOptions"): [
        "plain: int = 3",
        "improved: Annotated[int, traits.IfAbsent(0)] = 5",
    ],
    ("checkpoint", "CheckpointOptions"): ["tidy: Annotated[bool, traits.INCIDENTAL] = True"],
    ("optimizer", "AdamOptions"): ["plain: float = 0.5"],
    ("optimizer", "ParameterGroup"): ["plain: int = 1"],
    ("finetune", "LoraOptions"): ["plain: int = 2"],
    ("dataset", "DatasetOptions"): [
        'case: str = "keep"',
        "strip: Annotated[bool, traits.IfAbsent(False)] = True",
        "order: Annotated[int, traits.KEEPS_TOKENS, traits.CONVERSATIONS_ONLY] = 1",
    ],
    ("model", "ModelOptions"): [
        "plain: int = 1",
        "sinks: Annotated[Filled[int], traits.Fallback(7)] = None",
        "cap: Annotated[float, traits.IfAbsent(0.0)] = 30.0",
    ],
}


def add_fields(path, class_name, fields):
    text = path.read_text()
    end_of_docstring = text.index('"""\n', text.index(f"class {class_name}(")) + 4
    lines = "".join(f"    {field}\n" for field in fields)
    text = text[:end_of_docstring] + lines + text[end_of_docstring:]
    path.write_text(
        text.replace("from launcher", "from launcher.options import traits\nfrom launcher", 1)
    )


@pytest.mark.slow
def test_a_key_is_added_by_its_field_alone(tmp_path):
    for folder in ("launcher", "conf"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for (module, class_name), fields in NEW_FIELDS.items():
        add_fields(tmp_path / f"launcher/options/{module}.py", class_name, fields)
    shutil.copy(Path(__file__).with_name("later_release.py"), tmp_path)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "later_release.py"],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr

"""Checkpoints that Megatron-LM wrote, and the means to rewrite them as other programs would."""

import json
import shutil
from pathlib import Path

import torch

from launcher.__main__ import main
from tests.support.configs import saved_tensors

FIXTURES = Path(__file__).parents[2] / "fixtures" / "megatron"
ITERATION = "iter_0000010"
RANK_FILE = "model_optim_rng.pt"


def expected_of(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def copy_of(name, folder):
    return Path(shutil.copytree(FIXTURES / name, folder / name))


def run_import(source, output, *arguments):
    return main(["import", str(source), str(output), *map(str, arguments)])


def imported_tensors(source, output, *arguments):
    assert run_import(source, output, *arguments) == 0
    return saved_tensors(output)


def rank_files(folder):
    return sorted(folder.glob(f"*/mp_rank_*/{RANK_FILE}"))


def load(path):
    """For the fixtures alone, which we made."""
    return torch.load(path, weights_only=False)


def rewrite(folder, change):
    """`change` edits what each rank saved."""
    for path in rank_files(folder):
        content = load(path)
        change(content)
        torch.save(content, path)
    return folder


def assert_equal_tensors(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []

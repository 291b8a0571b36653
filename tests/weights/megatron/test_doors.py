"""Each place that takes weights sends a Megatron checkpoint to `import`."""

import re
import shlex

import pytest

from launcher.__main__ import main
from tests.weights.megatron.checkpoints import FIXTURES, ITERATION, copy_of, run_import

DOORS = [
    "plan model=hf model.path={}",
    "plan checkpoint.init_from={}",
    "resume {}",
    "resume {} run_dir=new",
    "eval {} dataset.path=text.txt",
    "generate {} --prompt Hello",
    "export {} out",
    "run_dir={}",
]


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("folder", ["legacy_tensor_2", f"torch_dist_one_rank/{ITERATION}"])
def test_every_door_prints_the_command(door, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    copy_of(folder.partition("/")[0], tmp_path)
    assert main(door.format(folder).split()) == 2
    assert re.search(rf"python -m launcher import \S*{folder} ", capsys.readouterr().err)


def test_the_advice_works_when_followed(tmp_path, capsys):
    source = copy_of("legacy_tensor_2", tmp_path / "my runs")
    assert main(["resume", str(source)]) == 2
    command, use = re.search(
        "`python -m launcher (.*)`.* with (.*)", capsys.readouterr().err
    ).groups()
    assert main(shlex.split(command.replace("TOKENIZER", "null"))) == 0
    assert main(["plan", *shlex.split(use)]) == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("resume {}", "checkpoint.init_from="),
        ("resume {}/checkpoints/step_10 run_dir=new", "checkpoint.init_from="),
        ("run_dir={}", "checkpoint.init_from="),
        ("eval {}", "no data of their own"),
    ],
)
def test_imported_weights_do_not_pass_for_a_run(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_import(FIXTURES / "legacy_tensor_2", "imported") == 0
    assert main(command.format("imported").split()) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["imported"]

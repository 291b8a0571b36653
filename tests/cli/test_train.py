"""Hydra's flags through the real command, none of which may import torch."""

import sys

import pytest
import yaml

from launcher.cli import COMMANDS
from launcher.cli.hydra.completion import suggestions
from launcher.cli.hydra.config_files import shipped_folder
from tests.launch.commands import launch


@pytest.fixture
def without_torch(tmp_path):
    """A working directory in which importing torch ends the process."""
    (tmp_path / "torch.py").write_text("import os; os._exit(99)")
    return tmp_path


def test_help_lists_commands_recipes_and_groups(without_torch):
    text = launch(without_torch, "--help").stdout
    assert [command for command in COMMANDS if f"\n  {command} " not in text] == []
    assert "fused_ema_adamw" in text and "--cfg job" in text and ": null" not in text
    lines = [line.split(maxsplit=1) for line in text.splitlines()]
    for path in (shipped_folder() / "experiment").iterdir():
        assert [path.stem, path.read_text().splitlines()[1].removeprefix("# ")] in lines
    assert "SOURCE" in launch(without_torch, "eval", "--help").stdout


def test_cfg_job_shows_every_key_and_makes_no_folder(without_torch):
    shown = yaml.safe_load(launch(without_torch, "--cfg", "job", "optimizer=lars").stdout)
    assert shown["optimizer"]["name"] == "lars" and shown["parallel"]["tensor"] == 1
    assert [path.name for path in without_torch.glob("[!._]*")] == ["torch.py"]


def test_config_errors_are_exit_2_with_no_traceback_and_no_folder(without_torch):
    ended = launch(
        without_torch, "optimizer=sdg", "train.setps=1", "hydra.job.chdir=true", status=2
    )
    assert ended.stderr.startswith("Error: 3 problems") and len(ended.output.splitlines()) == 4
    assert [path.name for path in without_torch.glob("[!._]*")] == ["torch.py"]


def test_a_folder_that_is_no_run_is_not_written_to(without_torch):
    for flags in ([], ["-m"]):
        ended = launch(without_torch, *flags, "run_dir=.", status=2)
        assert "holds other files" in ended.stderr
    assert "not a run" in launch(without_torch, "resume", ".", status=2).stderr
    assert not list(without_torch.glob("*.json")) and not (without_torch / ".lock").exists()


def test_completion_offers_commands_choices_and_keys():
    assert suggestions("python -m launcher re") == ["resume", "report"]
    assert suggestions("megatron-launcher optimizer=l") == ["optimizer=lars"]
    assert suggestions("python -m launcher plan optimizer=lars optimizer.ee") == ["optimizer.eeta="]
    assert suggestions("python -m launcher optimizer=nope train.se") == []


def test_the_installed_bash_function_completes_after_an_equals_sign(without_torch):
    script = """eval "$($0 -m launcher -sc install=bash)"
    COMP_LINE="$0 -m launcher optimizer=la"; COMP_POINT=${#COMP_LINE}
    _launcher_completion python la =; echo "${COMPREPLY[@]}"
    """
    assert launch(without_torch, "-c", script, sys.executable, program=["bash"]).stdout == "lars\n"

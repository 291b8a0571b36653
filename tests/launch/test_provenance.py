import json
import subprocess
import sys

import pytest
import torch

from launcher.checkpoint import provenance
from tests.launch.commands import SMALL, launch, summary


@pytest.mark.slow
def test_each_start_is_recorded_without_secrets_and_other_code_is_named(tmp_path):
    git = ["git", "-C", str(tmp_path), "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    arguments = (*SMALL, "run_dir=run", "train.steps=3", "+env.MY_TOKEN=hunter2hunter2")
    launch(tmp_path, *arguments, "train.stop_after_steps=1")
    file = tmp_path / "run" / "provenance.json"
    record = json.loads(file.read_text())
    record["starts"][0]["versions"]["torch"] = "1.0"
    file.write_text(json.dumps(record))

    ended = launch(tmp_path, "resume", "run", "parallel.nproc=2")
    assert "other code: torch was 1.0, and is 2." in ended.output
    assert "hunter2" not in file.read_text()
    first, second = json.loads(file.read_text())["starts"]
    assert (first["step"], second["step"]) == (0, 1)
    assert "+env.MY_TOKEN=(hidden)" in first["command"]
    assert second["command"] == ["python", "-m", "launcher", "resume", "run", "parallel.nproc=2"]
    assert second["commits"]["working_directory"] == commit
    assert second["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert list(second["devices"].values()) == [2]
    assert second["data_digests"] == summary(tmp_path / "run")["data_digests"]


def test_a_resume_under_the_same_code_says_nothing(tmp_path, caplog):
    for step in (0, 5):
        provenance.record_start(tmp_path, step, {})
    assert not caplog.messages


def test_the_arguments_of_a_users_script_are_left_out(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py", "--key", "abcdefghij"])
    assert provenance.own_command() == ["mine.py"]

import json
import shlex
import subprocess
import sys

import pytest

from launcher.cli import prepare, preview
from launcher.errors import UserError
from tests.data.support import END, Bench, alpaca


@pytest.fixture
def overrides(tmp_path):
    rows = [
        alpaca("[red]\x1b[2J", "a"),
        alpaca("q", "a" * 40),
        alpaca("q" * 40),
        alpaca(answer=None),
    ]
    return [
        "finetune=sft",
        "dataset=files",
        f"dataset.path={Bench(tmp_path).write(rows)}",
        f"dataset.cache_dir={tmp_path / 'cache'}",
        "dataset.seq_length=32",
        "dataset.on_bad_row=skip",
        "finetune.cut_max_seqlen=true",
    ]


def test_preview_prints_only_json_on_stdout(overrides, capsys):
    assert preview.main(["--json", *overrides]) == 0
    output = capsys.readouterr()
    first, second = map(json.loads, output.out.splitlines())
    assert first["labels"] == [-100] * 12 + [97, END] and first["input_ids"][-2:] == [97, END]
    assert len(second["input_ids"]) == 32
    assert "2 samples; 1 cut, 1 dropped, 1 skipped" in output.err
    preview.main(["--json", *overrides, "--rows", "1"])
    assert len(capsys.readouterr().out.splitlines()) == 1


def test_preview_marks_trained_text_and_obeys_nothing_in_it(overrides, capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    preview.main(overrides)
    shown = capsys.readouterr().out
    assert "<|user|>[red]\\x1b[2J<|end|><|assistant|>[[a<|end|>]]" in shown
    assert "Packed: 2 rows of 32, 71.9% real tokens" in shown
    assert "29 to 32  " + "#" * 40 + " 1" in shown
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    preview.main(overrides)
    assert "\x1b[32ma<|end|>\x1b[0m" in capsys.readouterr().out


def test_prepare_says_how_to_train_on_what_it_wrote(overrides, tmp_path, capsys):
    preview.main(["--json", *overrides])
    expected = capsys.readouterr().out
    assert prepare.main([str(tmp_path / "lang=en" / "my chats"), *overrides]) == 0
    advice = capsys.readouterr().out.splitlines()[-1].partition(": ")[2]
    preview.main(["--json", *shlex.split(advice), overrides[3]])
    assert capsys.readouterr().out == expected


def test_prepare_refuses_what_it_would_ignore(overrides, tmp_path):
    with pytest.raises(UserError, match="OUT_PREFIX"):
        prepare.main(overrides)
    with pytest.raises(UserError, match=r"dataset\.weights"):
        prepare.main([str(tmp_path / "out"), *overrides, "dataset.weights=[2]"])


def test_neither_command_imports_torch_or_transformers(overrides, tmp_path):
    script = (
        "import sys; from launcher.cli import prepare, preview; "
        "prepare.main(sys.argv[1:]); preview.main(sys.argv[2:]); "
        "print({'torch', 'transformers', 'megatron', 'pyarrow'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, str(tmp_path / "out"), *overrides]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("set()\n")

import json
import shlex
import signal
import subprocess
import sys
import threading

import pytest

from launcher.cli import prepare, preview
from launcher.cli.compose import compose_config
from launcher.data.storage.indexed import IndexedWriter
from launcher.errors import UserError
from tests.data.support import END, Bench, alpaca, real_template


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


def test_preview_counts_one_of_a_thing_in_the_singular(tmp_path, capsys):
    path = Bench(tmp_path).write([alpaca("Is Oslo far?", "No.")])
    given = ["finetune=sft", "dataset=files", f"dataset.path={path}", "dataset.seq_length=64"]
    preview.main([*given, f"dataset.cache_dir={tmp_path / 'cache'}"])
    shown = capsys.readouterr().out
    assert ": 1 sample;" in shown and "Packed: 1 row of 64" in shown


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


def test_the_advice_keeps_long_samples_and_additional_keys(tmp_path, capsys):
    path = Bench(tmp_path).write([alpaca("q" * 40, weight=2)])
    cache = f"dataset.cache_dir={tmp_path / 'cache'}"
    given = ["finetune=sft", "dataset=files", f"dataset.path={path}", "dataset.seq_length=32"]
    given += ["finetune.no_cut_token=true", "finetune.dataset_additional_keys=[weight]"]
    prepare.main([str(tmp_path / "out"), *given, cache])
    advice = shlex.split(capsys.readouterr().out.splitlines()[-1].partition(": ")[2])
    finetune = compose_config(advice).finetune
    assert finetune.no_cut_token and finetune.dataset_additional_keys == ("weight",)


def test_the_advice_keeps_what_the_files_do_not_record(tmp_path, capsys):
    given = ["dataset=files", f"dataset.path={Bench(tmp_path).write([alpaca()])}", "finetune=lora"]
    given += [f"tokenizer.chat_template={real_template('qwen2_5')}", "dataset.split=[8,1,1]"]
    prepare.main([str(tmp_path / "out"), *given, f"dataset.cache_dir={tmp_path / 'cache'}"])
    advice = shlex.split(capsys.readouterr().out.splitlines()[-1].partition(": ")[2])
    asked, advised = compose_config(given), compose_config(advice)
    assert (advised.tokenizer, advised.finetune) == (asked.tokenizer, asked.finetune)
    assert advised.dataset.split == (8, 1, 1)


def test_sigterm_to_prepare_leaves_no_file_and_no_thread(tmp_path, monkeypatch):
    path = Bench(tmp_path).write("Some text.\n" * 10_000, "text.txt")
    monkeypatch.setattr(IndexedWriter, "add", lambda *_: signal.raise_signal(signal.SIGTERM))
    threads = threading.active_count()
    # Otherwise a failure here would end the test's process.
    previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with pytest.raises(SystemExit, match="143"):
            prepare.main([str(tmp_path / "out/text"), "dataset=files", f"dataset.path={path}"])
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert not list((tmp_path / "out").iterdir()) and threading.active_count() <= threads


def test_cutting_an_indexed_sample_keeps_the_assistants_header(tmp_path):
    bench, prefix = Bench(tmp_path), str(tmp_path / "out")
    path = bench.write([alpaca("Start" + "q" * 60, "Short.")])
    given = ["finetune=sft", "dataset=files", f"dataset.path={path}"]
    prepare.main([prefix, *given, f"dataset.cache_dir={bench.cache}"])
    options = {"name": "indexed", "seq_length": 32}
    (shown,) = bench.shown(prefix, **options)
    assert shown.startswith("<|user|>Start")
    assert shown.endswith("q<|end|><|assistant|>«Short.<|end|>»")
    assert len(bench.source(prefix, **options).tokens[0]) == 32


@pytest.mark.parametrize("mode", [True, False])
def test_thinking_cannot_be_chosen_for_indexed_files(tmp_path, mode):
    with pytest.raises(UserError, match=r"dataset\.enable_thinking: .*prepare"):
        Bench(tmp_path).config("out", name="indexed", enable_thinking=mode)

import json
import logging
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.schema import Config
from launcher.train.monitor import terminal as monitor_progress
from launcher.train.monitor.record import Monitor
from launcher.train.monitor.terminal import ProgressDisplay


def line(step, **more):
    return {
        "step": step,
        "loss": 1 / step,
        "lr": 0.1,
        "grad_norm": 2.0,
        "tokens_per_s": 1500.0,
    } | more


def start(folder, first_step=0, total_steps=10, facts=None, **logging_keys):
    config = Config(logging=logging_keys, env={"HF_TOKEN": "hunter2"})
    return Monitor(
        config, folder, first_step=first_step, total_steps=total_steps, facts=facts or {}
    )


def run(folder, first_step, last_step, total_steps=10, **logging_keys):
    monitor = start(folder, first_step, total_steps, **logging_keys)
    for step in range(first_step + 1, last_step + 1):
        monitor.record(line(step))
    monitor.flush()
    monitor.close()


def recorded(folder):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(text, parse_constant=refuse) for text in lines]


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("launcher"), "propagate", True)
    caplog.set_level(logging.INFO, "launcher")
    return lambda: list(dict.fromkeys(caplog.messages))


def test_a_step_can_be_read_at_full_precision_as_soon_as_it_is_recorded(tmp_path):
    monitor = start(tmp_path)
    monitor.record(line(3))
    assert recorded(tmp_path) == [line(3)]
    monitor.close()


def test_sparse_logging_keeps_evaluations_and_the_last_step(tmp_path):
    monitor = start(tmp_path, every=4)
    for step in range(1, 11):
        monitor.record(line(step, val_loss=1.0) if step == 5 else line(step))
    monitor.close()
    assert [entry["step"] for entry in recorded(tmp_path)] == [4, 5, 8, 10]


def test_numbers_that_json_lacks_become_null(tmp_path):
    monitor = start(tmp_path)
    monitor.record(line(1, loss=float("nan"), grad_norm=float("inf"), skipped=True))
    monitor.close()
    assert recorded(tmp_path) == [line(1, loss=None, grad_norm=None, skipped=True)]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    checkpoint=st.integers(0, 7),
    every=st.integers(1, 3),
    damage=st.sampled_from(
        [b"", b'{"step": 8, "lo', b"\0" * 50 + b"\n", b'{"step": 1}', b"[]\n\n"]
    ),
)
def test_a_resumed_record_equals_the_unbroken_one(tmp_path_factory, checkpoint, every, damage):
    unbroken, broken = tmp_path_factory.mktemp("a"), tmp_path_factory.mktemp("b")
    run(unbroken, 0, 10, every=every)
    run(broken, 0, 7, every=every)
    with (broken / "metrics.jsonl").open("ab") as file:
        file.write(damage)
    run(broken, checkpoint, 10, every=every)
    assert (broken / "metrics.jsonl").read_bytes() == (unbroken / "metrics.jsonl").read_bytes()


def test_a_pipe_gets_the_summary_and_a_few_plain_lines(tmp_path, messages, capsys):
    monitor = start(tmp_path, total_steps=5000, facts={"Model": "100% tiny", "Run folder": "x"})
    for step in range(1, 5001):
        monitor.record(line(step, val_loss=0.25) if step == 777 else line(step))
    monitor.close()
    assert messages()[:2] == ["Model       100% tiny", "Run folder  x"]
    assert len(messages()) == 2 + 1 + 20 + 1
    assert "step  777/5000  val_loss 0.2500" in messages()
    assert messages()[-1].startswith("step 5000/5000  loss 0.0002")
    assert "\r" not in "".join(capsys.readouterr())


def test_a_slow_run_speaks_each_minute_and_its_warm_up_does_not_count(
    tmp_path, messages, monkeypatch
):
    clock = [0.0]
    monkeypatch.setattr(monitor_progress, "monotonic", lambda: clock[0])
    monitor = start(tmp_path, first_step=100, total_steps=1000)
    for step in range(101, 108):
        clock[0] += 500 if step == 101 else 20
        monitor.record(line(step))
    monitor.close()
    assert [message.split()[1] for message in messages()] == ["101/1000", "104/1000", "107/1000"]
    assert messages()[-1].endswith("1.5k tokens/s  4h 57m left")  # 893 steps of 20 s


ON_A_TERMINAL = """
import logging, pathlib, sys
from launcher.schema import Config
from launcher.train.monitor.record import Monitor
logging.basicConfig(level=logging.INFO, format="%(message)s")
monitor = Monitor(Config(), pathlib.Path(sys.argv[1]), first_step=0, total_steps=3, facts={})
for step in (1, 2, 3):
    monitor.record({"step": step, "loss": 1.5, "tokens_per_s": 10})
    logging.warning("logged %d", step)
    print("printed", step)
monitor.close()
print("done")
"""


def screen_rows(output):
    rows = []
    for text in output.split("\n"):
        row = ""
        for piece in text.split("\r"):
            row = piece + row[len(piece) :]
        rows.append(row.rstrip())
    return rows


def test_messages_appear_above_the_bar_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [sys.executable, "-c", ON_A_TERMINAL, str(tmp_path)]
    output = b""
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        with suppress(OSError):
            while block := os.read(ours, 4096):
                output += block
    os.close(ours)
    *above, bar, done, _ = screen_rows(output.decode())
    assert above == [f"{word} {step}" for step in (1, 2, 3) for word in ("logged", "printed")]
    assert bar.startswith("step 3/3 [") and "loss 1.5000  10 tokens/s" in bar
    assert done == "done"


def test_the_terminal_shows_an_objectives_metrics(caplog):
    caplog.set_level("INFO", "launcher")
    line = {"step": 1, "loss": 2.0, "accuracy": 0.25, "val_loss": 3.0, "val_accuracy": 0.5}
    ProgressDisplay(0, 1).show(line)
    training, held_out = caplog.messages
    assert "loss 2.0000  accuracy 0.2500" in training
    assert held_out.endswith("val_loss 3.0000  val_accuracy 0.5000")

"""The phases' times, peak memory, and `logging.profile`."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from launcher.devices.tracing import OUTSIDE_OPERATORS, TorchTrace
from launcher.errors import ConfigError
from launcher.train.start.length_warnings import doubts_about_length
from tests.support.configs import losses, metrics, small_config
from tests.support.ranks import run_training

PHASES = ("data_seconds", "passes_seconds", "update_seconds")


def traces(folder):
    return sorted(str(path.relative_to(folder / "profile")) for path in folder.glob("profile/*/*"))


def phases_in(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    return [each["name"] for each in events if str(each.get("name")).startswith("launcher::")]


@pytest.mark.slow
@pytest.mark.engine
def test_a_range_is_traced_across_a_stop_and_changes_no_loss(train, tmp_path):
    def run(name, *more):
        return train(small_config(tmp_path / name, "train.steps=5", "model.num_layers=1", *more))

    run("plain")
    run("run", "logging.profile=[2,4]", "train.stop_after_steps=3")
    assert not [each for each in run("run", "logging.profile=[2,4]")["warnings"] if "prof" in each]
    assert losses(tmp_path / "run") == losses(tmp_path / "plain")
    assert traces(tmp_path / "run") == [
        f"steps_{steps}/rank_0.{kind}" for steps in ("2_to_3", "4_to_4") for kind in ("json", "txt")
    ]
    first = tmp_path / "run/profile/steps_2_to_3"
    assert sorted(phases_in(first / "rank_0.json")) == sorted(
        2 * ["launcher::data", "launcher::passes", "launcher::update"]
    )
    _, _, *rows = (first / "rank_0.txt").read_text().splitlines()
    shares = [float(row.split("%")[0]) for row in rows]
    assert len(rows) == 10 and shares == sorted(shares, reverse=True) and sum(shares) < 101

    for line in metrics(tmp_path / "plain"):
        assert 0 < sum(line[key] for key in PHASES) <= line["tokens"] / line["tokens_per_s"]
        assert line["peak_memory_bytes"] > 100 << 20
    warnings = run("plain", "logging.profile=[4,6]", "train.steps=6")["warnings"]
    assert any("too late to trace steps 4 to 5" in each for each in warnings)
    assert traces(tmp_path / "plain")[0] == "steps_6_to_6/rank_0.json"


@pytest.mark.slow
def test_only_the_chosen_ranks_are_traced_and_a_failed_trace_ends_no_run(train, tmp_path):
    settings = "train.steps=2", "parallel.nproc=2", "logging.profile=[1,1]"
    train(small_config(tmp_path / "one", *settings, "logging.profile_ranks=[1]"))
    assert traces(tmp_path / "one") == ["steps_1_to_1/rank_1.json", "steps_1_to_1/rank_1.txt"]

    (tmp_path / "all/profile/steps_1_to_1/rank_1.txt").mkdir(parents=True)
    summary = train(small_config(tmp_path / "all", *settings, "logging.profile_ranks=all"))
    assert summary["status"] == "finished" and "steps_1_to_1/rank_0.txt" in traces(tmp_path / "all")
    assert any("the trace of rank 1 failed" in each for each in summary["warnings"])


def syncs_and_peak(config, rank):
    from torch_npu import _records

    torch.npu.reset_peak_memory_stats()
    # The last rank is the fullest.
    torch.empty(rank.index << 24, device=rank.device)
    _records.syncs.clear()
    run_training(config, rank)
    return list(_records.syncs), torch.npu.max_memory_allocated()


@pytest.mark.slow
@pytest.mark.engine
def test_an_accelerator_is_timed_and_traced_without_a_wait(two_npus, tmp_path):
    settings = "train.device=npu train.steps=4 parallel.nproc=2 logging.profile=[2,3]"
    config = small_config(tmp_path, *settings.split(), "model.num_layers=1")
    (syncs, _), (_, peak) = two_npus.call(syncs_and_peak, config)
    assert not [each for each in syncs if "phases.py" in each]
    first, *_, last = metrics(tmp_path)
    assert "update_seconds" not in first
    assert last["peak_memory_bytes"] == pytest.approx(peak, rel=1e-6)
    # On the stand-in each operator takes a millisecond, and loading data has none.
    assert last["data_seconds"] == 0 < last["update_seconds"] < last["passes_seconds"]
    folder = tmp_path / "profile/steps_2_to_3"
    [table] = folder.glob("rank_0/*_ascend_pt/ASCEND_PROFILER_OUTPUT/operator_details.csv")
    operators = len(table.read_text().splitlines()) - 1
    assert 2 * sum(last[key] for key in PHASES) == pytest.approx(operators / 1000)
    _, milliseconds, calls, name = (folder / "rank_0.txt").read_text().splitlines()[2].split()
    assert float(milliseconds) == int(calls) == table.read_text().count(f"\n{name},")


def test_a_cuda_kernel_counts_once(tmp_path, monkeypatch):
    def event(key, device_type, microseconds, is_user_annotation=False):
        return SimpleNamespace(**locals(), count=1, self_device_time_total=microseconds)

    events = [
        event("aten::mm", DeviceType.CPU, 3e6),
        event("gemm", DeviceType.CUDA, 3e6),
        event("triton_update", DeviceType.CUDA, 1e6),
        event("launcher::update", DeviceType.CUDA, 2e6, is_user_annotation=True),
    ]
    profile = SimpleNamespace(start=tuple, export_chrome_trace=str, key_averages=lambda: events)
    monkeypatch.setattr(torch.profiler, "profile", lambda activities: profile)
    (tmp_path / "rank_0.json").touch()
    costs = TorchTrace(on_cuda=True).write(tmp_path / "rank_0")
    assert {cost.name: cost.seconds for cost in costs} == {"aten::mm": 3, OUTSIDE_OPERATORS: 1}


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ("logging.profile=[11,12]", "ends at step 10, so nothing is traced"),
        ("logging.profile=[9,12]", "the trace ends before 12"),
        ("logging.profile=[4,5] train.stop_after_steps=3", "stops at step 3"),
        ("logging.profile=[1,2] logging.profile_ranks=[0,3]", "[3] get no trace"),
    ],
)
def test_what_will_not_be_traced_is_named(settings, warning):
    (doubt,) = doubts_about_length(small_config(None, *settings.split()), 10, 100)
    assert warning in doubt


@pytest.mark.parametrize(
    "setting", ["profile=[3,2]", "profile=[0,2]", "profile=[3]", "profile=3", "profile_ranks=[0]"]
)
def test_a_bad_range_is_refused(setting):
    with pytest.raises(ConfigError, match=r"logging.*profile"):
        small_config(None, f"logging.{setting}")


@pytest.mark.parametrize("steps", ["5", "[5]", "[1,2,3]"])
def test_a_range_of_another_form_is_shown_the_right_one(steps):
    with pytest.raises(ConfigError, match=r"logging.profile: write it as \[first_step,last_step\]"):
        small_config(None, f"logging.profile={steps}")

"""Spikes: finding them, naming their documents, and `train.skip_spikes`."""

import json
import random

import pytest
import torch

from launcher.cli.compose import compose_config
from launcher.errors import ConfigError, TrainingError
from launcher.store.manifest import checkpoint_folders
from launcher.train.state.progress import Progress
from launcher.train.step.spikes import MOST_SKIPS_IN_A_ROW, SpikeDetector
from tests.launch.commands import summary
from tests.support.configs import losses, metrics, saved_tensors, small_config

# Conversations are trained in their order, two in a step. So number 15 is in step 8.
BAD_ROW, BAD_STEP = 15, 8
SKIP = "train.skip_spikes=10"


def loss_that_hates_tildes(losses, batch):
    labels = batch["labels"]
    return (losses * (1 + 300 * (labels == ord("~")))).sum(), (labels != -100).sum()


def config_for(tmp_path, name, *settings, bad_rows=(BAD_ROW,)):
    rows = (
        {"prompt": f"Say {number}", "completion": "~~~ ok" if number in bad_rows else "well ok"}
        for number in range(80)
    )
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    base = (
        f"finetune.name=sft dataset.name=files dataset.path={tmp_path / 'chat.jsonl'} "
        "dataset.no_shuffle=true dataset.split=[1,0,0] dataset.seq_length=64 model.num_layers=2 "
        "train.global_batch_size=2 train.micro_batch_size=1 optimizer.name=fused_ema_adamw "
        f"optimizer.lr=1e-3 train.loss={__name__}:loss_that_hates_tildes"
    )
    return small_config(tmp_path / name, *" ".join([base, *settings]).split())


def spikes(run_dir):
    return list(map(json.loads, (run_dir / "spikes.jsonl").read_text().splitlines()))


def judged(steps, skip_factor=None):
    detector = SpikeDetector(Progress(""), skip_factor)
    found = (detector.judge(step, *values) for step, values in enumerate(steps, start=1))
    return [spike for spike in found if spike is not None]


@pytest.mark.parametrize("noise", [0.02, 0.5])
def test_noise_is_no_spike_and_a_jump_is_one_also_while_the_loss_falls(noise):
    draw = random.Random(0)
    steps = [
        (2 + 4 * 0.97**step + draw.gauss(0, noise), draw.lognormvariate(0, 0.3))
        for step in range(2000)
    ]
    assert judged(steps, 10) == []
    steps[40] = (steps[40][0] + 1 + 12 * noise, 1.0)
    steps[900], steps[950] = (2.0, 7.0), (2.0, 15.0)
    found = [(s.step, s.median_loss is not None, s.skipped) for s in judged(steps, 10)]
    assert found == [(41, True, False), (901, False, False), (951, False, True)]


def test_steps_without_a_gradient_set_no_limit():
    assert judged([(1.0, 0.0)] * 30 + [(1.0, 1.0)] * 3, 2) == []


@pytest.mark.parametrize("value", ["true", "false", "1", "0.5", "-3", "many"])
def test_the_factor_is_a_number_above_one(value):
    with pytest.raises(ConfigError, match=r"train\.skip_spikes"):
        compose_config([f"train.skip_spikes={value}"])


@pytest.mark.engine
def test_a_spike_is_named_with_its_documents_and_is_still_trained(train, tmp_path):
    result = train(config_for(tmp_path, "run", "logging.every=5"))
    (warning,) = [text for text in result["warnings"] if "spiked" in text]
    assert warning.startswith(f"step {BAD_STEP}: ") and "chat.jsonl: 14-15." in warning
    (spike,) = spikes(tmp_path / "run")
    assert (spike["step"], spike["document_ids"]) == (BAD_STEP, [[14], [15]])
    lines = {line["step"]: line for line in metrics(tmp_path / "run")}
    assert lines[BAD_STEP]["spike"] and "skipped" not in lines[BAD_STEP]
    assert (result["spikes"], result["skipped_steps"]) == (1, 0)
    assert "spiked" in (tmp_path / "run/report.html").read_text()


@pytest.mark.engine
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "kind",
    [
        "model.moe.num_experts=4 model.moe.balancing_bias=true",
        "train.precision=fp16 train.initial_loss_scale=4",
        "parallel.nproc=2 parallel.distributed_optimizer=true parallel.overlap_grad_reduce=true "
        "parallel.overlap_param_gather=true",
        "parallel.pipeline=2",
    ],
)
def test_a_skipped_update_changes_nothing(train, tmp_path, kind):
    result = train(config_for(tmp_path, "run", SKIP, kind, "checkpoint.keep_every=1"))
    before, skipped, after = (
        saved_tensors(tmp_path / f"run/checkpoints/step_{BAD_STEP + offset}")
        for offset in (-1, 0, 1)
    )
    torch.testing.assert_close(skipped, before, rtol=0, atol=0)
    assert not all(torch.equal(after[key], before[key]) for key in before)
    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines if line.get("skipped")] == [BAD_STEP]
    assert len({line.get("loss_scale") for line in lines}) == 1
    assert (result["skipped_spikes"], result["skipped_steps"]) == (1, 1)
    assert spikes(tmp_path / "run")[0]["document_ids"] == [[14], [15]]


@pytest.mark.slow
def test_an_overflow_is_no_spike(train, tmp_path):
    config = config_for(tmp_path, "run", SKIP, "train.precision=fp16 train.loss_scale=4096")
    result = train(config)
    assert metrics(tmp_path / "run")[BAD_STEP - 1]["grad_norm"] is None
    assert (result["spikes"], result["skipped_steps"]) == (0, 1)


@pytest.mark.slow
def test_a_resumed_run_has_the_history_and_records_no_spike_twice(train, tmp_path):
    train(config_for(tmp_path, "whole", SKIP))
    for last_step in (BAD_STEP - 1, BAD_STEP + 1):
        train(config_for(tmp_path, "broken", SKIP, f"train.stop_after_steps={last_step}"))
    newest = checkpoint_folders(tmp_path / "broken")[0]
    newest.rename(tmp_path / "lost")
    result = train(config_for(tmp_path, "broken", SKIP))
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    assert spikes(tmp_path / "broken") == spikes(tmp_path / "whole")
    assert result["skipped_spikes"] == 1


def test_a_spike_before_a_resume_is_among_the_last_warnings(train, tmp_path):
    train(config_for(tmp_path, "run", SKIP, f"train.stop_after_steps={BAD_STEP + 1}"))
    result = train(config_for(tmp_path, "run", SKIP))
    assert "1 step(s) spiked before the last resume. See spikes.jsonl." in result["warnings"]


@pytest.mark.slow
def test_a_long_series_of_skips_stops_the_run_across_a_resume_too(train, tmp_path):
    def config(*more):
        keys = "train.steps=35 checkpoint.every=3 checkpoint.keep=1 parallel.nproc=2"
        return config_for(tmp_path, "run", SKIP, keys, *more, bad_rows=range(BAD_ROW, 80))

    stopped = train(config("train.stop_after_steps=20"))
    assert sum("spiked" in text for text in stopped["warnings"]) == 5
    last_step = BAD_STEP + MOST_SKIPS_IN_A_ROW - 1
    with pytest.raises(TrainingError, match=f"step {last_step}: 20 updates in a row"):
        train(config())
    assert summary(tmp_path / "run")["status"] == "failed"
    assert len(spikes(tmp_path / "run")) == MOST_SKIPS_IN_A_ROW
    assert (tmp_path / "run/checkpoints/step_6").is_dir()
    assert train(config("train.skip_spikes=null"))["status"] == "finished"


@pytest.mark.slow
def test_a_blends_documents_are_numbered_in_their_own_source(train, tmp_path):
    (tmp_path / "good.jsonl").write_text('{"prompt": "Say", "completion": "well ok"}\n' * 30)
    paths = f"[{tmp_path / 'good.jsonl'},{tmp_path / 'chat.jsonl'}]"
    train(config_for(tmp_path, "run", f"dataset.path={paths} dataset.weights=[1,1]", bad_rows=[7]))
    (spike,) = spikes(tmp_path / "run")
    assert {name[-10:]: found for name, found in spike["sources"].items()} == {
        "good.jsonl": [7],
        "chat.jsonl": [7],
    }
    assert sorted(spike["document_ids"]) == [[7], [37]]

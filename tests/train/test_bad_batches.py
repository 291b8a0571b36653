"""A batch whose loss or gradient is not finite, and `train.skip_steps`."""

import math

import pytest
import torch

from launcher.errors import TrainingError, UserError
from launcher.launch.changes import refuse_changes
from launcher.store.manifest import resumed_manifest
from tests.support.configs import losses, metrics, saved_tensors
from tests.train.test_spikes import BAD_STEP, SKIP, config_for, spikes

pytestmark = pytest.mark.engine


def has_tildes(batch):
    return torch.is_grad_enabled() and bool((batch["labels"] == ord("~")).any())


def nan_loss(losses, batch):
    return losses.sum() * (math.nan if has_tildes(batch) else 1), (batch["labels"] != -100).sum()


def nan_gradient(losses, batch):
    # The root of 0 is finite, and its slope is not.
    extra = (losses.sum() * 0).sqrt() if has_tildes(batch) else 0
    return losses.sum() + extra, (batch["labels"] != -100).sum()


def crash(losses, batch):
    assert not has_tildes(batch)
    return nan_loss(losses, batch)


def with_loss(tmp_path, name, loss, *settings):
    return config_for(tmp_path, name, f"train.loss={__name__}:{loss}", *settings)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("loss", "finding"), [("nan_loss", "the loss is nan"), ("nan_gradient", "norm is nan")]
)
def test_it_is_named_and_the_errors_advice_gets_past_it(train, tmp_path, loss, finding):
    config = with_loss(tmp_path, "run", loss, "checkpoint.every=5")
    with pytest.raises(TrainingError, match=rf"step 8: .*{finding}.*chat.jsonl: 14-15\.") as error:
        train(config)
    (spike,) = spikes(tmp_path / "run")
    assert (spike["document_ids"], spike["grad_norm"]) == ([[14], [15]], None)
    advised = with_loss(tmp_path, "run", loss, str(error.value).split("'")[-2])
    refuse_changes(resumed_manifest(tmp_path / "run"), advised, tmp_path / "run")
    result = train(advised)
    assert (result["status"], result["skipped_steps"]) == ("finished", 1)
    late = with_loss(tmp_path, "run", loss, "train.skip_steps=[3,8]")
    with pytest.raises(UserError, match="has trained step 3 already"):
        refuse_changes(resumed_manifest(tmp_path / "run"), late, tmp_path / "run")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("loss", "layout"),
    [
        ("nan_loss", "model.moe.num_experts=4 model.moe.balancing_bias=true"),
        ("nan_loss", "train.loss_scale=auto parallel.pipeline=2"),
        ("nan_gradient", "parallel.nproc=2 parallel.distributed_optimizer=true"),
    ],
)
def test_skipping_it_equals_passing_over_it_unseen(train, tmp_path, loss, layout):
    result = train(with_loss(tmp_path, "skipped", loss, layout, SKIP))
    assert (result["spikes"], result["skipped_spikes"]) == (1, 1)
    assert any("is nan. The update was skipped. Its conv" in text for text in result["warnings"])
    keeping = "checkpoint.keep_every=1", f"train.skip_steps=[{BAD_STEP}]"
    train(with_loss(tmp_path, "passed", "crash", layout, *keeping))
    assert metrics(tmp_path / "passed")[BAD_STEP - 1]["passed_over"]
    assert losses(tmp_path / "skipped")[BAD_STEP:] == losses(tmp_path / "passed")[BAD_STEP:]
    before, after = (saved_tensors(tmp_path / f"passed/checkpoints/step_{n}") for n in (7, 8))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    ends = (saved_tensors(tmp_path / name) for name in ("skipped", "passed"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_a_run_that_passes_over_every_step_fails(train, tmp_path):
    with pytest.raises(TrainingError, match="nothing was learned"):
        train(config_for(tmp_path, "run", "train.steps=2 train.skip_steps=[1,2]"))

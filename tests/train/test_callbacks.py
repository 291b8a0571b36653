"""train.callbacks, logging.layer_stats and checkpoint.every_minutes."""

from collections import defaultdict

import pytest
import torch

from launcher.errors import TrainingError, UserError
from launcher.store.manifest import checkpoint_folders
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.support.ranks import run_training

pytestmark = pytest.mark.engine

SHARDED = "parallel.nproc=2 parallel.distributed_optimizer=true"
EXPERTS = "model.moe.num_experts=4 model.moe.balancing_bias=true model.moe.score_function=sigmoid"
# With a smaller eps, Adam magnifies the rounding of a gradient that is nearly zero.
ADAM = "optimizer.name=fused_ema_adamw optimizer.eps=1e-6"
# What is trained, and its layout.
LAYOUTS = {
    "tensor": (ADAM, "parallel.tensor=2"),
    "sharded muon": ("optimizer.name=muon", SHARDED),
    "pipeline, tied": ("model.tie_embeddings=true train.loss_scale=1024", "parallel.pipeline=2"),
    "experts": (EXPERTS, "parallel.expert=2"),
    "lora": ("finetune.name=lora dataset.seq_length=128", "parallel.tensor=2"),
    "context": (ADAM, "parallel.context=2"),
}


def config_with(folder, callback, *overrides):
    keys = " ".join(overrides).split()
    return small_config(folder, f"train.callbacks=[tests.support.callbacks:{callback}]", *keys)


def read_in(train, folder, *overrides):
    train(config_with(folder, "Reader", "train.steps=2 logging.layer_stats=2", *overrides))
    return torch.load(folder / "read.pt")


def kept_steps(folder):
    return sorted(int(each.name.removeprefix("step_")) for each in checkpoint_folders(folder))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", LAYOUTS)
def test_a_callback_reads_the_tensors_of_one_rank_in_any_layout(tmp_path, train, case):
    trained, layout = LAYOUTS[case]
    alone = read_in(train, tmp_path / "alone", trained)
    split = read_in(train, tmp_path / "split", trained, layout)
    torch.testing.assert_close(split, alone, atol=2e-5, rtol=1e-3)
    saved = saved_tensors(tmp_path / "split")
    weights = {key: saved[key] for key in saved if not key.startswith("optimizer/")}
    torch.testing.assert_close({key: split[key] for key in weights}, weights, atol=0, rtol=0)

    squares = defaultdict(float)
    for key, gradient in split.items():
        kind, _, name = key.partition("/")
        if kind == "gradient":
            layer = ".".join(name.split(".")[: 3 if name.startswith("decoder.layers") else -1])
            weight = split[f"model/{name}"]
            found = {"grad": gradient, "weight": weight, "update": weight - split[f"before/{name}"]}
            for what, values in found.items():
                squares[f"{what}_norm/{layer}"] += values.double().square().sum().item()
            squares["grad_norm"] += gradient.double().square().sum().item()
    first, second = metrics(tmp_path / "split")
    assert not any("_norm/" in key for key in first)
    logged = {key: value for key, value in second.items() if "_norm" in key}
    assert logged == pytest.approx({key: value**0.5 for key, value in squares.items()}, rel=1e-4)


def test_the_gradient_is_the_one_that_plain_sgd_follows(tmp_path, train):
    plain = "optimizer.name=sgd optimizer.momentum=0 optimizer.weight_decay=0 optimizer.clip_grad=0"
    read = read_in(train, tmp_path, plain, "schedule.name=const train.loss_scale=64")
    rate, name = metrics(tmp_path)[1]["lr"], "decoder.layers.0.mlp.linear_fc1.weight"
    followed = (read[f"before/{name}"] - read[f"model/{name}"]) / rate
    torch.testing.assert_close(read[f"gradient/{name}"], followed, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("how", ["", "parallel.nproc=2 checkpoint.async_save=true"])
@pytest.mark.slow_after(1)
def test_a_callback_logs_saves_stops_and_resumes_without_changing_the_run(tmp_path, train, how):
    keys = f"train.steps=7 train.eval_every=4 logging.every=5 checkpoint.keep=null {how}"
    train(small_config(tmp_path / "plain", *keys.split(), "logging.every=1"))
    config = config_with(folder := tmp_path / "run", "Diary", keys)
    stopped = train(config)
    assert (stopped["status"], stopped["step"]) == ("stopped", 5)
    assert train(config)["status"] == "finished"

    calls = (folder / "calls.txt").read_text().splitlines()
    assert [call for call in calls if call != "save step_3"] == [
        *("start 0", "record 3", "evaluation 4", "record 4", "record 5", "save step_5"),
        *("end [1, 2, 3, 4, 5]", "start 5", "evaluation 7", "record 7", "save step_7"),
        "end [1, 2, 3, 4, 5, 6, 7]",
    ]
    assert calls.count("save step_3") == 1 and kept_steps(folder) == [3, 5, 7]
    third, fourth, *_ = metrics(folder)
    assert third["twice/loss"] == 2 * third["loss"]
    assert fourth["gap"] == fourth["val_loss"] - fourth["loss"]
    assert losses(folder) == [losses(tmp_path / "plain")[step - 1] for step in (3, 4, 5, 7)]
    assert "<h2>twice</h2>" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("callback", "error", "message"),
    [
        ("Absent", UserError, "cannot load tests.support.callbacks:Absent"),
        ("torch", UserError, "is not a subclass of launcher.Callback"),
        ("Misspelt", UserError, "on_steps would never be called. Did you mean on_step"),
        ("NumberedState", UserError, "with text as keys, and it has 1"),
        ("UnknownTensor", TrainingError, "Did you mean decoder.final_layernorm.weight"),
        ("LogsLoss", TrainingError, "'loss' cannot name a metric"),
    ],
)
@pytest.mark.slow_after(2)
def test_a_mistake_ends_all_ranks_before_a_step_is_recorded(
    tmp_path, train, callback, error, message
):
    with pytest.raises(error, match=message):
        train(config_with(tmp_path, callback, "parallel.nproc=2"))
    assert metrics(tmp_path) == []


def test_a_failing_callback_leaves_the_checkpoint_that_was_being_written(tmp_path, train):
    keys = "parallel.nproc=2 checkpoint.every=2 checkpoint.async_save=true"
    with pytest.raises(TrainingError, match=r"(?s)LateGradient failed.*only in on_gradients"):
        train(config_with(tmp_path, "LateGradient", keys))
    assert kept_steps(tmp_path) == [2]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ("checkpoint.keep=2", [4, 6, 7]),
        ("checkpoint.keep=null parallel.nproc=2", [2, 4, 6, 7]),
        # Step 6 would go once step 8 had shown the weights of step 7 to be sound.
        ("checkpoint.every=0", [6, 7]),
        ("checkpoint.every_minutes=10", [4, 6]),
    ],
)
def test_the_clock_saves_and_takes_no_place_of_another_checkpoint(tmp_path, train, keys, kept):
    keys = f"train.steps=9 checkpoint.every=2 checkpoint.every_minutes=1e-9 {keys}"
    with pytest.raises(TrainingError, match="as planned"):
        train(config_with(tmp_path / "broken", "FailsAtEight", keys))
    assert kept_steps(tmp_path / "broken") == kept
    train(small_config(tmp_path / "broken", *keys.split()))
    train(small_config(tmp_path / "plain", *keys.split(), "checkpoint.every_minutes=null"))
    assert losses(tmp_path / "broken") == losses(tmp_path / "plain")
    assert kept_steps(tmp_path / "broken") == kept_steps(tmp_path / "plain")


def train_with_a_burst_in_layer_two(config, rank):
    from launcher.optim.update import Updater

    plain_step = Updater.step

    def step(updater, *arguments):
        for slot in updater.slots if updater.update_count == 9 else ():
            slot.grad.mul_(1000 if slot.name.startswith("decoder.layers.2.") else 1)
        return plain_step(updater, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Updater, "step", step)
        return run_training(config, rank)


def test_a_spike_records_each_layers_gradient_and_the_report_marks_the_layer(tmp_path, one_rank):
    config = small_config(tmp_path, "train.steps=12", "logging.layer_stats=3")
    one_rank.call(train_with_a_burst_in_layer_two, config)
    spike = metrics(tmp_path)[9]
    assert spike["spike"] and "weight_norm/decoder.layers.2" not in spike
    assert spike["grad_norm/decoder.layers.2"] == pytest.approx(spike["grad_norm"], rel=1e-2)
    assert (
        '<tr class="best"><td class="key">decoder.layers.2<'
        in (tmp_path / "report.html").read_text()
    )

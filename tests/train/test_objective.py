"""The loss is a true mean over tokens, and `train.loss` can replace it."""

import json

import pytest
import torch

from launcher.errors import UserError
from launcher.report.page import write_page
from tests.support import manual, probes
from tests.support.configs import losses, metrics, saved_tensors, small_config

pytestmark = pytest.mark.engine

# With the end-of-turn token, 1 and 30 labels.
ROWS = [
    {"instruction": "Say nothing.", "output": "", "weight": 3.0},
    {"instruction": "Spell.", "output": "abcdefghijklmnopqrstuvwxyzabc", "weight": 0.5},
    {"instruction": "Add 2 and 2.", "output": "Four", "weight": 1.0},
    {"instruction": "Hi", "output": "Hello there!", "weight": 0.0},
]
PAIRS = torch.arange(4 * 8).view(4, 8) * 7


def weighted(losses, batch):
    return (losses * batch["weight"]).sum(), ((batch["labels"] != -100) * batch["weight"]).sum()


def from_logits(losses, batch, logits):
    own = torch.nn.functional.cross_entropy(
        logits.transpose(1, 2), batch["labels"], reduction="none"
    )
    return weighted(own, batch)


def from_both(losses, batch, logits):
    (first, count), (second, _) = weighted(losses, batch), from_logits(losses, batch, logits)
    return (first + second) / 2, count


def doubled(losses, batch):
    return 2 * losses.sum(), 2 * (batch["labels"] != -100).sum()


def no_count(losses, batch):
    return losses.sum()


def with_metrics(losses, batch):
    labelled = batch["labels"] != -100
    rows = labelled.any(1).sum()
    found = {"twice": 2 * losses.sum(), "length": (labelled.sum(), rows), "never": (0, 0)}
    return losses.sum(), labelled.sum(), found


def manuals_metrics(losses, batch, logits):
    names = {}
    exec(manual.example("objectives.md", "def with_accuracy"), names)
    return names["with_accuracy"](losses, batch, logits)


def taken_name(losses, batch):
    return losses.sum(), 1, {"lr": 1}


def not_a_sum(losses, batch):
    return losses.sum(), 1, {"each": losses}


def changing_names(losses, batch):
    return losses.sum(), 1, {f"length_{int(batch['lengths'][0])}": 1}


@pytest.fixture
def step(train, tmp_path):
    """One step of plain SGD at rate 1, so that the weights show the gradient."""

    def take(settings="", rows=ROWS):
        folder = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        path = tmp_path / f"data_{folder.name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        base = (
            "optimizer.name=sgd optimizer.lr=1 optimizer.momentum=0 optimizer.clip_grad=null "
            "schedule.name=const train.steps=1 finetune.name=sft dataset.name=files "
            f"dataset.path={path} dataset.split=[1,0,0] dataset.no_shuffle=true "
            f"dataset.seq_length=80 train.global_batch_size={len(rows)} "
            f"train.micro_batch_size={len(rows)}"
        )
        train(small_config(folder, *base.split(), *settings.split()))
        return folder

    return take


def assert_same_step(found, expected):
    assert losses(found) == pytest.approx(losses(expected), abs=1e-5)
    torch.testing.assert_close(saved_tensors(found), saved_tensors(expected), rtol=0, atol=1e-5)


def mixture(runs, shares):
    """What one step on several samples must give, from a step on each alone."""
    total = sum(shares)
    loss = sum(losses(run)[0] * share for run, share in zip(runs, shares, strict=True)) / total
    tensors = [saved_tensors(run) for run in runs]
    return loss, {
        key: sum(each[key] * share for each, share in zip(tensors, shares, strict=True)) / total
        for key in tensors[0]
    }


@pytest.mark.slow
def test_samples_count_by_their_labels_however_they_are_batched(step):
    loss, weights = mixture([step(rows=[row]) for row in ROWS[:2]], [1, 30])
    for settings in ("", "train.micro_batch_size=1", "train.micro_batch_size=1 parallel.nproc=2"):
        together = step(settings, ROWS[:2])
        assert losses(together)[0] == pytest.approx(loss, abs=1e-5)
        torch.testing.assert_close(saved_tensors(together), weights, rtol=0, atol=1e-5)


def test_padded_unpadded_and_packed_give_the_same_step(step):
    padded = step()
    packed = "dataset.neat_pack=true dataset.seq_length=320 train.global_batch_size=1"
    for settings in ("finetune.no_pad_to_seq_lengths=true", packed):
        for layout in ("", "parallel.pipeline=2"):
            run = step(f"{settings} {layout} train.micro_batch_size=1")
            assert metrics(run)[0]["tokens"] == metrics(padded)[0]["tokens"]
            assert_same_step(run, padded)
    leaky = step(f"{packed} dataset.neat_pack=false dataset.pack=true train.micro_batch_size=1")
    assert losses(leaky)[0] != pytest.approx(losses(padded)[0], abs=1e-4)


@pytest.mark.slow
def test_a_users_loss_weights_samples_by_a_column(step):
    loss, weights = mixture([step(rows=[row]) for row in ROWS[:3]], [3.0 * 1, 0.5 * 30, 1.0 * 5])
    packed = "dataset.neat_pack=true dataset.seq_length=320 train.global_batch_size=1"
    for function, settings in [
        ("weighted", "train.micro_batch_size=1 parallel.nproc=2"),
        ("weighted", f"{packed} train.micro_batch_size=1 parallel.context=2"),
        ("weighted", "finetune.no_pad_to_seq_lengths=true parallel.pipeline=2"),
        ("from_logits", "parallel.tensor=2"),
        ("from_logits", "parallel.context=2"),
    ]:
        own = f"train.loss={__name__}:{function} finetune.dataset_additional_keys=[weight]"
        run = step(f"{own} {settings}")
        assert losses(run)[0] == pytest.approx(loss, abs=1e-5), settings
        torch.testing.assert_close(saved_tensors(run), weights, rtol=0, atol=1e-5)


def test_losses_and_logits_both_reach_the_output_weight_under_overlap(step):
    own = "model.tie_embeddings=false finetune.dataset_additional_keys=[weight]"
    overlap = "parallel.nproc=2 parallel.overlap_grad_reduce=true train.micro_batch_size=1"
    found = step(f"{own} {overlap} train.loss={__name__}:from_both")
    assert_same_step(found, step(f"{own} train.loss={__name__}:weighted"))


def test_a_users_count_does_not_rescale_the_balancing_loss(step):
    experts = "model.moe.num_experts=4 model.moe.aux_loss_coeff=0.5"
    assert_same_step(step(f"{experts} train.loss={__name__}:doubled"), step(experts))


@pytest.mark.parametrize(
    "layout",
    ["", "parallel.nproc=2", "parallel.tensor=2", "parallel.pipeline=2", "parallel.context=2"],
)
@pytest.mark.slow_after(1)
def test_metrics_are_means_over_the_global_batch(step, layout):
    (line,) = metrics(step(f"train.loss={__name__}:with_metrics train.micro_batch_size=1 {layout}"))
    assert line["twice"] == pytest.approx(2 * line["loss"])
    assert line["length"] == (1 + 30 + 5 + 13) / 4
    assert "never" not in line


def test_metrics_reach_evaluation_the_summary_and_the_report(train, tmp_path):
    own = (f"train.loss={__name__}:manuals_metrics", "optimizer.name=fused_ema_adamw")
    summary = train(small_config(tmp_path, *own, "train.steps=3"))
    line = metrics(tmp_path)[-1]
    for form in ("{}", "val_{}", "val_{}_ema"):
        # A row has 32 positions, of which nearly all have a label.
        labels_in_a_row = line[form.format("loss_per_answer")] / line[form.format("loss")]
        assert 31 < labels_in_a_row < 32.001
        assert 0 <= line[form.format("accuracy")] <= 1
    assert summary["val_accuracy"] == line["val_accuracy"]
    assert ">loss_per_answer<" in write_page(tmp_path, tmp_path / "report.html").read_text()


def one_step_on_pairs(config, rank):
    """A loss on pairs of rows needs nothing but the interface."""
    from launcher.train.objectives.base import Mean, Score, Scorer
    from launcher.train.objectives.whole_rows import in_rows
    from launcher.train.state.local_model import LocalModel
    from launcher.train.step import passes

    class Pairs(Scorer):
        metric_names, scores_whole_rows = ("margin",), True

        def expected_count(self, batch):
            return len(batch.batch["lengths"]) / 2 / config.parallel.context

        def score(self, chunk, hidden, batch, gradient_scale):
            losses = in_rows(chunk.token_losses(hidden, batch), batch)
            chosen, rejected = -losses.sum(1).view(-1, 2).t()
            margins, pairs = chosen - rejected, chosen.new_full((), len(chosen))
            loss = -torch.nn.functional.logsigmoid(margins).sum()
            return Score(Mean(loss, pairs), {"margin": Mean(margins.sum(), pairs)})

    state = LocalModel(config, rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "choose_scorer", lambda config: Pairs())
        batch = probes.plain_batch(PAIRS, labels=PAIRS.roll(-1))
        totals = passes.Passes(state).train([batch], 1, 1.0)
    return totals.loss, totals.metrics["margin"], totals.count, totals.divisor


def test_an_objective_can_count_pairs(one_rank, two_ranks, tmp_path):
    (logits,) = one_rank.call(probes.logits, small_config(tmp_path), PAIRS)
    sums = logits.log_softmax(-1).gather(2, PAIRS.roll(-1)[..., None]).sum((1, 2))
    margins = sums[::2] - sums[1::2]
    expected = (-margins.sigmoid().log().mean().item(), margins.mean().item(), 2, 2)
    for found in two_ranks.call(one_step_on_pairs, small_config(tmp_path, "parallel.context=2")):
        assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (f"{__name__}:no_count", r"must return \(sum, count\)"),
        (f"{__name__}:missing", "cannot load"),
        (f"{__name__}:taken_name", "cannot name a metric 'lr'"),
        (f"{__name__}:not_a_sum", "the metric each as one sum"),
        (f"{__name__}:changing_names train.micro_batch_size=1", "the same names each time"),
        ("os:getcwd", r"must take \(losses, batch\)"),
    ],
)
def test_a_wrong_loss_function_is_named(step, reference, message):
    with pytest.raises(UserError, match=f"train.loss: .*{message}"):
        step(f"train.loss={reference}")

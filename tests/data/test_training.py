"""The data options change real training, on one rank and on two."""

import json
import re
from dataclasses import replace

import pytest

from launcher.errors import UserError
from tests.data.support import alpaca
from tests.support import manual
from tests.support.configs import losses, metrics, small_config

pytestmark = pytest.mark.engine

# Of 8 and 24, 12 and 20, 14 and 18, and twice 16 tokens: four full rows of 32.
ROWS = [
    alpaca("q" * (size // 4), "abcdefghijklmnopqrs"[: size - 4 - size // 4])
    for size in (8, 24, 12, 20, 14, 18, 16, 16)
]


def weighted(losses, batch):
    """Runs the manual's own example."""
    example = {}
    exec(manual.example("objectives.md", "def weighted"), example)
    return example["weighted"](losses, batch)


@pytest.fixture
def run(train, bench):
    def trained(rows, *overrides):
        folder = bench.folder / f"run{len(list(bench.folder.glob('run*')))}"
        settings = ["finetune.name=sft", "dataset.name=files", f"dataset.path={bench.write(rows)}"]
        settings += ["dataset.split=[1,0,0]", "train.steps=3", "optimizer.lr=0.003"]
        train(small_config(folder, *settings, *overrides))
        return folder

    return trained


def test_the_loss_is_the_same_padded_unpadded_and_neatly_packed(run):
    padded = losses(run(ROWS))
    unpadded = ["finetune.no_pad_to_seq_lengths=true"]
    neat = ["dataset.neat_pack=true", "train.global_batch_size=4"]
    for options in (unpadded, neat):
        for layout in ("parallel.pipeline=1", "parallel.pipeline=2"):
            assert losses(run(ROWS, *options, layout)) == pytest.approx(padded, abs=1e-4)
    leaky = losses(run(ROWS, "dataset.pack=true", "train.global_batch_size=4"))
    assert leaky != pytest.approx(padded, abs=1e-3)


def test_the_manuals_objective_counts_a_weight_of_two_as_two_copies(run):
    weights = [2, 0, 1, 1, 3, 0, 0, 1]
    copies = [row for row, weight in zip(ROWS, weights, strict=True) for _ in range(weight)]
    expected = losses(run(copies))
    rated = [row | {"weight": weight} for row, weight in zip(ROWS, weights, strict=True)]
    options = ["finetune.dataset_additional_keys=[weight]", f"train.loss={__name__}:weighted"]
    for more in ([], ["dataset.neat_pack=true", "train.global_batch_size=4", "parallel.nproc=2"]):
        assert losses(run(rated, *options, *more)) == pytest.approx(expected, abs=1e-4)


def test_epochs_of_packed_rows_run_as_planned_and_the_schedule_ends_with_them(run):
    options = ["dataset.neat_pack=true", "train.global_batch_size=2", "train.steps=null"]
    by_epochs = run(ROWS, *options, "train.epochs=2", "dataset.return_document_ids=true")
    by_steps = run(ROWS, *options, "train.steps=4")
    assert [line["lr"] for line in metrics(by_epochs)] == [line["lr"] for line in metrics(by_steps)]
    steps = map(json.loads, (by_epochs / "documents.jsonl").read_text().splitlines())
    seen = [number for step in steps for row in step["document_ids"] for number in row]
    assert sorted(seen) == sorted([*range(8)] * 2)


def test_a_blend_with_workers_on_two_ranks_equals_one_rank(train, bench):
    paths = [bench.write(f"{word} " * 400, f"{word}.txt") for word in ("alpha", "omega")]
    settings = ["dataset.name=files", f"dataset.path={paths}", "dataset.weights=[7,1]"]
    settings += ["dataset.split=[8,2,0]", "train.steps=4"]
    one, two = bench.folder / "one", bench.folder / "two"
    train(small_config(one, *settings))
    more = ["parallel.nproc=2", "dataset.workers=1", "dataset.no_shared_storage=true"]
    train(small_config(two, *settings, *more))
    assert losses(two) == pytest.approx(losses(one), abs=1e-4)
    last = metrics(two)[-1]
    assert last["val_loss/alpha.txt"] == pytest.approx(
        metrics(one)[-1]["val_loss/alpha.txt"], abs=1e-4
    )
    assert last["val_loss/alpha.txt"] < last["val_loss/omega.txt"]


def open_as_a_node_of_its_own(config, rank):
    from launcher.train.session import open_rank_data

    own_cache = {"cache_dir": f"{config.dataset.cache_dir}/{rank.index}"}
    config = config.model_copy(update={"dataset": config.dataset.model_copy(update=own_cache)})
    return open_rank_data(config, replace(rank, local_index=0)).fingerprint


@pytest.mark.slow
def test_nodes_with_a_cache_each_open_the_data_as_advised(tmp_path, two_ranks):
    settings = ["parallel.nproc=2", f"dataset.cache_dir={tmp_path}"]
    with pytest.raises(UserError, match="missing or damaged on this node") as error:
        two_ranks.call(open_as_a_node_of_its_own, small_config(None, *settings))
    advice = re.search(r"set (\S+=\w+)", str(error.value))[1]
    first, second = two_ranks.call(open_as_a_node_of_its_own, small_config(None, *settings, advice))
    assert first == second

"""Which keys of a finished config are filled again for another layout."""

from contextlib import suppress
from itertools import combinations, product

import pytest

from launcher import Config
from launcher.errors import ConfigError
from launcher.launch.refilling import validate_refilling
from launcher.options.values import get_key, with_keys

RELEASE_REFILLED = (
    *("train.micro_batch_size", "parallel.sequence", "parallel.layers_per_stage"),
    *("finetune.variable_seq_lengths", "dataset.split", "parallel.nproc"),
)
RUNS = [
    {},
    {"parallel.nproc": 4, "train.micro_batch_size": 1},
    {"parallel.tensor": 2, "parallel.sequence": True, "dataset.seq_length": 6},
    {"parallel.pipeline": 3, "parallel.layers_per_stage": [1, 2, 1]},
    {"model.moe.num_experts": 4, "finetune.name": "sft", "dataset.neat_pack": True},
]
CHANGES = [
    {},
    *({"parallel.tensor": 1}, {"parallel.tensor": 4}, {"parallel.pipeline": 2}),
    *({"parallel.context": 2}, {"parallel.nproc": 6}, {"train.global_batch_size": 2}),
    {"dataset.val_path": "b"},
]


def finished(keys):
    return Config(**with_keys({"dataset": {"name": "files", "path": "a"}}, keys))


def as_the_release_did(values, given):
    """Release 0.1 cleared the smallest set of keys that gave a valid config."""
    keys = [k for k in RELEASE_REFILLED if get_key(values, k) is not None and k not in given]
    for size in range(len(keys) + 1):
        for cleared in combinations(keys, size):
            with suppress(ConfigError):
                return Config(**with_keys(values, dict.fromkeys(cleared)))
    return None


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.slow_after(1)
def test_a_run_without_a_record_is_refilled_as_the_release_did(run):
    saved = finished(run).model_dump(mode="json")
    for first, second in combinations(CHANGES, 2):
        values = with_keys(saved, changes := first | second)
        refilled = None
        with suppress(ConfigError):
            refilled = validate_refilling(values, {}, changes)
        assert refilled == as_the_release_did(values, changes), changes


def test_a_record_refuses_nothing_more_and_leaves_rate_length_and_batch_alone():
    for run, changes in product(RUNS, CHANGES):
        config = finished(run)
        # As if an earlier release had worked out other values.
        earlier = {"optimizer.lr": 0.123, "train.steps": 77, "train.global_batch_size": 48}
        values = with_keys(config.model_dump(mode="json"), earlier | changes)
        if as_the_release_did(values, changes) is not None:
            refilled = validate_refilling(values, config.implied | earlier, changes).model_dump()
            for key in earlier.keys() - changes.keys():
                assert get_key(refilled, key) == earlier[key]


def refill(run, changes):
    config = finished(run)
    values = with_keys(config.model_dump(mode="json"), changes)
    return validate_refilling(values, config.implied, changes)


def test_implied_keys_become_what_a_new_run_would_get_and_typed_ones_stay():
    pipeline = {"parallel.pipeline": 2}
    assert refill({}, pipeline) == finished(pipeline)
    assert refill({}, pipeline).train.micro_batch_size == 8
    assert refill({"train.micro_batch_size": 16}, pipeline).train.micro_batch_size == 16


def test_only_a_typed_key_that_gives_way_is_named():
    assert refill({}, {"parallel.nproc": 4}).warnings == ()
    assert refill({"train.micro_batch_size": 16}, {"parallel.nproc": 4}).warnings == (
        "train.micro_batch_size: 16 no longer fits, so it is now 4.",
    )


def test_an_implied_batch_is_not_raised_to_suit_more_ranks():
    with pytest.raises(ConfigError, match=r"train\.global_batch_size: 16 is not a multiple of 32"):
        refill({}, {"parallel.nproc": 32})


def test_a_config_knows_its_implied_keys():
    config = Config(train={"seed": 1234, "steps": None}, optimizer={"lr": "auto"})
    assert {"train.steps", "optimizer.lr", "train.device"} <= config.implied.keys()
    assert "train.seed" not in config.implied
    changed = config.model_copy(update={"train": config.train.model_copy(update={"steps": 3})})
    assert config.implied.keys() - changed.implied.keys() == {"train.steps"}

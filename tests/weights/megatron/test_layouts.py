"""Checkpoints of Megatron-LM's own pretrain_gpt.py, against the losses that it reported."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from launcher.__main__ import main
from tests.support.configs import metrics, saved_tensors, small_config
from tests.weights.huggingface.models import load_model, logits_of, save_tokenizer
from tests.weights.megatron.checkpoints import (
    FIXTURES,
    ITERATION,
    assert_equal_tensors,
    copy_of,
    expected_of,
    imported_tensors,
    run_import,
)

WITH_MTP = ["legacy_tensor_2_experts", "torch_dist_0_21_experts"]
# No Hugging Face family holds the last one.
NAMES = sorted({path.parent.name for path in FIXTURES.glob("*/expected.json")} - {WITH_MTP[-1]})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_after(4)
def test_the_export_gives_megatrons_loss_in_transformers(name, tmp_path):
    assert run_import(FIXTURES / name, tmp_path / "run") == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "hf")]) == 0
    expected = expected_of(name)
    tokens = torch.tensor(expected["tokens"])
    logits = logits_of(load_model(tmp_path / "hf"), tokens[None, :-1])[0]
    assert cross_entropy(logits, tokens[1:]).item() == pytest.approx(expected["loss"], abs=1e-4)


def test_an_iteration_and_a_release_are_read_like_their_folder(tmp_path):
    source = copy_of("legacy_interleaved", tmp_path)
    expected = imported_tensors(source, tmp_path / "whole")
    assert_equal_tensors(imported_tensors(source / ITERATION, tmp_path / "one"), expected)
    (source / ITERATION).rename(source / "release")
    (source / "latest_checkpointed_iteration.txt").write_text("release\n")
    assert_equal_tensors(imported_tensors(source, tmp_path / "released"), expected)


def test_the_tokenizer_comes_along_and_the_optimizer_is_said_to_stay(tmp_path, capsys):
    save_tokenizer(tmp_path / "tokenizer")
    source = FIXTURES / "torch_dist_one_rank"
    found = imported_tensors(source, tmp_path / "run", f"tokenizer.path={tmp_path / 'tokenizer'}")
    assert all(key.startswith("model/") for key in found)
    assert "optimizer's state and the data position were not taken" in capsys.readouterr().out
    assert (tmp_path / "run/tokenizer/tokenizer.json").exists()


@pytest.mark.parametrize("name", WITH_MTP)
def test_a_run_starts_from_the_imported_weights_at_megatrons_losses(train, name, tmp_path):
    imported = imported_tensors(FIXTURES / name, tmp_path / "imported")
    (tmp_path / "text.txt").write_text("Pack my box with five dozen jugs" * 100)
    overrides = [
        f"checkpoint.init_from={tmp_path / 'imported'}",
        "train.steps=1",
        "optimizer.lr=1e-9",
        "dataset.no_shuffle=true",
    ]
    overrides += ["dataset.name=files", f"dataset.path={tmp_path / 'text.txt'}"]
    train(small_config(tmp_path / "run", *overrides))
    for key in ("loss", "mtp_loss"):
        assert metrics(tmp_path / "run")[0][key] == pytest.approx(expected_of(name)[key], abs=1e-5)
    trained = saved_tensors(tmp_path / "run")
    torch.testing.assert_close({key: trained[key] for key in imported}, imported)

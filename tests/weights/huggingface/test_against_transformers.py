import pytest
import torch

from launcher.errors import UserError
from tests.support import probes
from tests.support.configs import losses
from tests.weights.huggingface.models import (
    LLAMA_LIKE,
    assert_same_tensors,
    load_model,
    logits_of,
    read_tensors,
    sample_ids,
    save_model,
)
from tests.weights.huggingface.runs import (
    NO_UPDATE,
    batches_of,
    export,
    plain_adamw_losses,
    pretrained_config,
)

pytestmark = pytest.mark.engine

LAYOUTS = ["parallel.nproc=1", "parallel.tensor=2", "parallel.pipeline=2"]


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        *((variant, layout) for variant in LLAMA_LIKE for layout in LAYOUTS),
        ("qwen3_moe", "parallel.expert=2"),
    ],
)
@pytest.mark.slow_after(3)
def test_an_imported_model_gives_the_logits_of_transformers(
    tmp_path, one_rank, two_ranks, variant, layout
):
    """Covers grouped queries, QKV biases, and heads whose size is not the width's share."""
    ids = sample_ids()
    expected = logits_of(save_model(tmp_path, variant), ids)
    assert expected.std() > 0.5
    config = pretrained_config(None, tmp_path, layout)
    ranks = one_rank if config.parallel.world_size == 1 else two_ranks
    found = [logits for logits in ranks.call(probes.logits, config, ids) if logits is not None]
    assert found
    for logits in found:
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "layout", "dtype"),
    [
        ("llama3", "parallel.tensor=2", torch.bfloat16),
        ("llama_biases", "parallel.tensor=2", torch.float32),
        ("mistral", "parallel.nproc=1", torch.float16),
        ("qwen2", "parallel.tensor=2", torch.bfloat16),
        ("qwen3", "parallel.pipeline=2", torch.bfloat16),
        ("qwen3_moe", "parallel.expert=2", torch.bfloat16),
        ("qwen3_moe_unnormalised", "parallel.tensor=2", torch.float32),
        ("gpt2", "parallel.tensor=2", torch.float32),
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_import_then_export_returns_the_same_tensors(tmp_path, train, variant, layout, dtype):
    """The vocabulary of 101 is padded under tensor parallelism. Some variants are tied."""
    original = save_model(tmp_path / "base", variant, dtype)
    train(pretrained_config(tmp_path / "run", tmp_path / "base", layout, *NO_UPDATE))
    folder = export(tmp_path / "run", tmp_path / "out", "--shard-gb", "2e-5")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_same_tensors(read_tensors(folder), read_tensors(tmp_path / "base"))

    exported = load_model(folder)
    embedding, head = exported.get_input_embeddings().weight, exported.lm_head.weight
    assert len(embedding) == len(head) == 101
    assert (embedding is head) == original.config.tie_word_embeddings
    assert torch.equal(logits_of(exported, sample_ids()), logits_of(original, sample_ids()))


@pytest.mark.parametrize(
    ("variant", "layout"),
    [("llama3", "parallel.pipeline=2"), ("qwen3", "parallel.tensor=2"), ("gpt2", LAYOUTS[0])],
)
@pytest.mark.slow_after(1)
def test_training_follows_transformers_with_adamw(tmp_path, train, variant, layout):
    model = save_model(tmp_path / "base", variant)
    # A key's bias has no true gradient, and a smaller eps would turn its noise into steps.
    overrides = ("train.steps=5", "optimizer.lr=3e-3", "optimizer.eps=1e-5", layout)
    config = pretrained_config(tmp_path / "run", tmp_path / "base", *overrides)
    train(config)
    expected = plain_adamw_losses(model, config, batches_of(config))
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-4)
    exported = load_model(export(tmp_path / "run", tmp_path / "out"))
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("mistake", ["mistyped", "empty", "no weights"])
def test_a_wrong_weights_path_never_starts_from_random_weights(tmp_path, one_rank, mistake):
    save_model(tmp_path / "base", "llama3")
    whole = pretrained_config(tmp_path / "run", tmp_path / "base")
    (tmp_path / "empty").mkdir()
    for file in (tmp_path / "base").glob("model*"):
        file.unlink()
    path = tmp_path / ("base" if mistake == "no weights" else mistake)
    with pytest.raises(UserError, match=r"model\.path"):
        one_rank.train(pretrained_config(tmp_path / "run", path))
    # With the whole shape given, as in a saved config, validation does not need the folder.
    values = whole.model_dump(mode="json")
    values["model"]["path"] = str(path)
    with pytest.raises(UserError, match=r"model\.path"):
        one_rank.train(type(whole)(**values))
    assert not list(tmp_path.glob("run/checkpoints/*"))

"""Each causal model type of transformers on its own layers, against a plain loop.

A covering dozen runs by default. EVERY_TYPE=1 runs them all, in about four minutes.
"""

import os

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from launcher.errors import UserError
from tests.support.configs import losses
from tests.transformers_layers.small_models import save_small_model
from tests.weights.huggingface.models import load_model
from tests.weights.huggingface.runs import (
    batches_of,
    export,
    loss_and_backward,
    pretrained_config,
    samples_of,
)

COVERING = {
    "granite": "a factor on the logits",
    "mamba2": "recurrent layers",
    "vaultgemma": "a soft cap on the logits, and windows",
    "gptj": "a bias in the head",
    "lfm2": "convolutions beside attention",
    "nemotron_h": "Mamba-2, attention and experts",
    "kimi_linear": "linear attention",
    "olmoe": "experts that are stacked on loading",
    "deepseek_v4": "several residual streams, and buffers of integers",
    "glm_moe_dsa": "an indexer that gets no gradient",
    "gemma4": "a vision tower",
    "roberta": "positions that do not start at 0",
}
EVERY_TYPE = bool(os.environ.get("EVERY_TYPE"))
# The types that a run refuses, and a part of its reason.
REFUSED = {
    "cpmant": "lets a token see the later ones",
    "git": "cannot train GitForCausalLM",
    "prophetnet": "not the cross-entropy of the next token",
    "reformer": "cannot train ReformerModelWithLMHead",
    "xlnet": "lets a token see the later ones",
}
# So large an epsilon makes the update follow the gradient's size, and not only its sign.
RATE, EPSILON, DECAY = 1e-2, 1e-3, 0.5
ONE_UPDATE = (
    *("model.implementation=transformers", "train.steps=1", "optimizer.clip_grad=null"),
    *(f"optimizer.lr={RATE}", f"optimizer.eps={EPSILON}", f"optimizer.weight_decay={DECAY}"),
    *("optimizer.name=adamw", "optimizer.decay_biases_and_norms=true"),
    *("parallel.nproc=2", "parallel.distributed_optimizer=true"),
    *("parallel.overlap_grad_reduce=true", "dataset.neat_pack=true", "dataset.seq_length=192"),
)


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize(
    "model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if EVERY_TYPE else COVERING
)
def test_the_loss_and_an_update_are_those_of_transformers(tmp_path, train, model_type):
    """transformers takes each sample by itself, and we pack them on two data ranks."""
    try:
        model = save_small_model(tmp_path / "base", model_type)
        model(torch.arange(40)[None]).logits.sum().backward()
        model.zero_grad()
    except Exception as error:
        if model_type in COVERING:
            raise
        pytest.skip(f"no small model trains in transformers: {type(error).__name__}")

    def run():
        config = pretrained_config(tmp_path / "run", tmp_path / "base", *ONE_UPDATE)
        train(config)
        return config

    if model_type in REFUSED:
        with pytest.raises(UserError, match=REFUSED[model_type]):
            run()
        return
    (step,) = batches_of(run())
    expected = loss_and_backward(model, samples_of(step))
    assert losses(tmp_path / "run") == pytest.approx([expected], abs=1e-4)
    torch.optim.AdamW(model.parameters(), RATE, eps=EPSILON, weight_decay=DECAY).step()
    exported = load_model(export(tmp_path / "run", tmp_path / "out"))
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=1e-4)

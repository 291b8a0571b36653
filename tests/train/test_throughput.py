import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from launcher.planning.flops import flops_per_token
from tests.support.configs import metrics, small_config


def test_flops_are_what_torch_counts_in_transformers():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = small_config(None)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
    llama = LlamaConfig(vocab_size=264, num_attention_heads=4, attn_implementation="eager", **shape)
    model, ids = LlamaForCausalLM(llama), torch.zeros(1, 32, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(ids).logits.sum().backward()
    counts = {str(name): flops for name, flops in counter.get_flop_counts()["Global"].items()}
    # Eager attention computes the whole square, of which half is causal.
    expected = (counts["aten.mm"] + counts["aten.bmm"] / 2) / 32
    found = flops_per_token(config)
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.engine
def test_throughput_is_logged_only_when_asked(train, tmp_path):
    config = small_config(tmp_path / "on", "train.steps=1", "logging.log_throughput=true")
    train(config)
    train(small_config(tmp_path / "off", "train.steps=1"))
    (line,), (plain,) = metrics(tmp_path / "on"), metrics(tmp_path / "off")
    per_token = flops_per_token(config)
    assert line["tflops"] == pytest.approx(line["tokens_per_s"] * per_token / 1e12)
    assert line.keys() - plain.keys() == {"tflops", "mfu"}

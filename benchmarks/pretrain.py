"""Whole training steps on rows of 2048 tokens, against stock Megatron and transformers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from benchmarks.contenders import SMOLLM2_135M, Step, Trainer, compare, ours, race, torch_update
from benchmarks.harness import Result
from launcher import Config

LENGTH = 2048
ROWS = {"cpu": 1, "cuda": 4}
ROUNDS = {"cpu": 2, "cuda": 20}
SMOLLM2_CONFIG = {
    "model_type": "llama",
    "vocab_size": SMOLLM2_135M["vocab_size"],
    "hidden_size": SMOLLM2_135M["hidden_size"],
    "intermediate_size": SMOLLM2_135M["ffn_hidden_size"],
    "num_hidden_layers": SMOLLM2_135M["num_layers"],
    "num_attention_heads": SMOLLM2_135M["num_heads"],
    "num_key_value_heads": SMOLLM2_135M["num_query_groups"],
    "tie_word_embeddings": True,
}


def sections(device: str) -> dict[str, Any]:
    batch = {"global_batch_size": ROWS[device], "micro_batch_size": ROWS[device]}
    return {
        "model": SMOLLM2_135M,
        "dataset": {"seq_length": LENGTH},
        "train": batch | {"steps": 99},
    }


def _setting(device: str, keeps_freed_memory: bool, config: Config) -> tuple[Any, Any]:
    """A micro-batch, and the weights' type."""
    import torch

    from launcher.engine.on_cpu import keep_freed_memory

    if keeps_freed_memory:
        keep_freed_memory()
    shape = config.train.micro_batch_size, config.dataset.seq_length
    ids = torch.randint(config.model.vocab_size, shape, device=device)
    return ids, torch.float32 if device == "cpu" else torch.bfloat16


@contextmanager
def stock_megatron(
    device: str, keeps_freed_memory: bool, sections: dict[str, Any]
) -> Iterator[Step]:
    """Megatron's own layers. Of ours it has only the patches without which a CPU cannot run it."""
    import torch

    from launcher.engine import rank

    rank.keep_freed_memory = lambda: False
    config = Config(**sections | {"train": sections["train"] | {"device": device}})
    ids, dtype = _setting(device, keeps_freed_memory, config)
    shape, length = config.model, config.dataset.seq_length
    passes = config.train.global_batch_size // len(ids)
    with rank.start_rank(config):
        from megatron.core import tensor_parallel
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs

        from launcher.model.transformer_config import build_transformer_config

        tensor_parallel.model_parallel_cuda_manual_seed(0)
        settings = build_transformer_config(config, ids.device, dtype)
        settings.perform_initialization = True
        settings.bias_activation_fusion = settings.bias_dropout_fusion = device == "cuda"
        norms = {"qk_layernorm": bool(shape.qk_norm)}
        if device == "cuda":
            settings.apply_rope_fusion = settings.cross_entropy_loss_fusion = True
            spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**norms)
        else:
            spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", **norms)
        model = GPTModel(
            settings,
            spec,
            shape.vocab_size,
            length,
            share_embeddings_and_output_weights=shape.tie_embeddings,
            position_embedding_type="rope",
        ).to(device, dtype)
        positions = torch.arange(length, device=device).expand_as(ids)
        future = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)
        update = torch_update(model)

        def loss() -> Any:
            return model(ids, positions, future, labels=ids.roll(-1)).mean() / passes

        def step() -> int:
            for _ in range(passes - 1):
                loss().backward()
            update(loss())
            return passes * ids.numel()

        yield step


@contextmanager
def transformers_llama(
    device: str, keeps_freed_memory: bool, sections: dict[str, Any]
) -> Iterator[Step]:
    from transformers import AutoConfig, LlamaForCausalLM

    ids, dtype = _setting(device, keeps_freed_memory, Config(**sections))
    shape = AutoConfig.for_model(**SMOLLM2_CONFIG, use_cache=False, attn_implementation="sdpa")
    model = LlamaForCausalLM(shape).to(device, dtype)
    update = torch_update(model)

    def step() -> int:
        update(model(ids, labels=ids).loss)
        return ids.numel()

    yield step


def _share_of_peak(device: str, tokens_per_second: float) -> float:
    import torch

    from launcher.planning.flops import flops_per_token
    from launcher.train.monitor.throughput import peak_teraflops

    config = Config(**sections(device))
    flops = tokens_per_second * flops_per_token(config)
    return flops / 1e12 / peak_teraflops(torch.device(device), config.train.precision)


def _against(device: str, name: str, peer: Trainer, target: float | None) -> Iterator[Result]:
    # A peer is fastest when glibc keeps freed memory.
    entrants = {"ours": (ours, sections(device)), "peer": (peer, True, sections(device))}
    costs = race(device, entrants, ROUNDS[device])
    result = compare("pretraining, tokens/s", name, costs["ours"], costs["peer"], target)
    result.detail["share_of_matrix_peak"] = _share_of_peak(device, result.detail["tokens_per_s"])
    yield result


def megatron_is_a_peer(device: str) -> bool:
    """On a GPU its own attention is unfused, and nobody trains so. If it is none, that is said."""
    if device == "cpu" or find_spec("transformer_engine"):
        return True
    print("stock Megatron: left out, as Transformer Engine is not installed", file=sys.stderr)
    return False


def cases(device: str) -> Iterator[Result]:
    on_cpu = device == "cpu"
    if megatron_is_a_peer(device):
        yield from _against(device, "stock Megatron", stock_megatron, 2.5 if on_cpu else 1.0)
    yield from _against(device, "transformers", transformers_llama, 1.1 if on_cpu else None)

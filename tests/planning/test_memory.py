import statistics
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.cli.compose import compose_config
from launcher.planning.activation_memory import CHUNK_ELEMENTS, keeping_for, layer_activations
from launcher.planning.memory import _memory, estimate_memory
from launcher.planning.plan import make_plan
from launcher.planning.stages import layers_of_stages
from launcher.schema import Config
from tests.support.configs import small_config

STATE = ("weights", "gradients", "master_weights", "optimizer", "ema")
SHORT = "train.device=cpu train.steps=2 train.eval_batches=0 dataset.cache_dir={cache}"
# A child starts with its parent's peak, so a small process stands between pytest and the run.
PEAK_OF = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)
SHAPES = {
    "mostly weights and optimizer": "optimizer=fused_ema_adamw model.num_layers=4 "
    "model.hidden_size=640 model.ffn_hidden_size=2048 train.global_batch_size=1",
    "mostly activations": "model.num_layers=12 model.hidden_size=128 model.ffn_hidden_size=512 "
    "dataset.seq_length=256 train.global_batch_size=16",
    "one wide layer of experts": "optimizer=sgd model.num_layers=1 model.hidden_size=256 "
    "model.moe.num_experts=64 model.moe.ffn_hidden_size=768 train.global_batch_size=1",
    "a large vocabulary over two tensor ranks": "parallel.tensor=2 model.vocab_size=100000 "
    "model.hidden_size=256 model.tie_embeddings=false train.global_batch_size=2",
}


def measured_peak(folder, overrides):
    command = [sys.executable, "-m", "launcher", f"run_dir={folder}", *overrides]
    result = subprocess.run(
        [sys.executable, "-c", PEAK_OF, *command], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return int(result.stdout.split()[-1])


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Common overrides, and the interpreter's own peak: that of a run with next to no model."""
    folder = tmp_path_factory.mktemp("baseline")
    common = SHORT.format(cache=folder / "cache").split()
    return common, measured_peak(folder / "run", [*common, "train.global_batch_size=1"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in Linux's unit")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_the_estimate_is_within_a_quarter_of_the_measured_peak(tmp_path, baseline, shape):
    common, interpreter = baseline
    overrides = [*common, *SHAPES[shape].split()]
    estimate = make_plan(compose_config(overrides), "cpu").memory.total
    assert estimate == pytest.approx(measured_peak(tmp_path, overrides) - interpreter, rel=0.25)


def state_bytes(config, rank):
    from launcher.train.state.local_model import LocalModel

    state = LocalModel(config, rank)
    updater, parameters = state.build_updater(), [entry.parameter for entry in state.table]
    kept = [(key, value) for entry in updater.state.values() for key, value in entry.items()]
    slots = state.shards
    tensors = {
        "weights": parameters,
        "gradients": [weight.main_grad for weight in parameters if weight.requires_grad],
        "master_weights": [slot.weight for slot in slots if slot.model_weight is not None],
        "optimizer": [value for key, value in kept if key != "ema_params"],
        "ema": [value for key, value in kept if key == "ema_params"],
    }
    return {part: sum(tensor.nbytes for tensor in group) for part, group in tensors.items()}


GPT = (
    "model.normalization=layernorm model.activation=gelu model.bias=true "
    "model.position_embedding=learned"
)
ALL_TO_ALL = "parallel.context=2 parallel.context_algorithm=all_to_all"
EXPERTS = "model.moe.num_experts=4"
LATENT = "model.latent_attention.key_value_rank=32 model.latent_attention.value_head_size=12"


@pytest.mark.engine
@pytest.mark.parametrize(
    "overrides",
    [
        "parallel.nproc=2 optimizer.name=sgd model.tie_embeddings=false",
        "parallel.nproc=2 parallel.distributed_optimizer=true train.precision=bf16",
        "parallel.context=2 parallel.distributed_optimizer=true optimizer.name=fused_ema_adamw",
        f"parallel.tensor=2 {GPT}",
        f"parallel.tensor=2 optimizer.name=muon optimizer.ema_decay=0.9 {EXPERTS} "
        "optimizer.adamw_for=[self_attention.linear_proj]",
        "parallel.tensor=2 finetune.name=lora model.num_query_groups=2 train.precision=bf16",
        "parallel.pipeline=2 parallel.layers_per_stage=[1,3]",
        f"parallel.expert=2 parallel.distributed_optimizer=true {EXPERTS}",
        f"parallel.pipeline=2 model.mtp.num_layers=1 model.tie_embeddings=false {LATENT}",
    ],
)
@pytest.mark.slow_after(3)
def test_the_counted_parts_are_those_that_the_fullest_rank_holds(two_ranks, tmp_path, overrides):
    config = small_config(tmp_path, *overrides.split())
    parts = make_plan(config, "cpu").memory.parts
    fullest = max(two_ranks.call(state_bytes, config), key=lambda held: sum(held.values()))
    # Megatron pads a sharded buffer, so its halves differ a little.
    assert {part: parts[part] for part in STATE} == pytest.approx(fullest, rel=0.01)


def saved_by_second_layer(config, rank):
    """Bytes that autograd holds for it, beyond the weights and what all layers share."""
    import torch

    from launcher.train.state.local_model import LocalModel
    from launcher.train.step.passes import Passes
    from tests.support.probes import plain_batch

    state = LocalModel(config, rank)
    (model,), storages, totals = state.chunks, {}, []
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            storages[storage.data_ptr()] = storage.nbytes()
        return tensor

    for layer in model.decoder.layers:
        layer.register_forward_hook(lambda *_: totals.append(sum(storages.values())))
    shape = (config.train.micro_batch_size, config.dataset.seq_length)
    batch = Passes(state).arranger.arrange(plain_batch(torch.randint(256, shape)))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(batch)
    return totals[1] - totals[0]


@pytest.mark.engine
@pytest.mark.parametrize(
    "overrides",
    [
        "",
        GPT,
        "train.precision=bf16",
        "model.num_query_groups=1 model.qk_norm=true model.head_size=32",
        "model.num_query_groups=2 model.qk_norm=true",
        "model.dropout=0.1",
        "model.dropout=0.1 train.recompute=selective",
        "finetune.name=lora",
        "finetune.name=lora finetune.lora.dropout=0.1",
        "finetune.name=lora finetune.lora.targets=[linear_qkv]",
        "parallel.tensor=2",
        "parallel.tensor=2 parallel.sequence=true",
        "parallel.context=2 model.num_query_groups=2",
        f"parallel.expert=2 {EXPERTS}",
        f"parallel.tensor=2 {EXPERTS}",
        f"{EXPERTS} model.moe.shared_ffn_hidden_size=256 model.moe.shared_gate=true",
        f"{EXPERTS} model.bias=true model.activation=clamped_swiglu model.attention_sinks=true",
        "model.post_norms=true model.activation=geglu model.attention_gate=true",
        "model.sliding_window=16 model.attention_soft_cap=5",
        LATENT,
        f"{LATENT} model.latent_attention.query_rank=48 parallel.tensor=2 parallel.sequence=true",
        f"{LATENT} parallel.context=2",
        f"{LATENT} {ALL_TO_ALL}",
        f"{LATENT} model.indexer.top_k=16 model.indexer.num_heads=4 model.indexer.head_size=16",
        f"{LATENT} model.indexer.top_k=16 model.indexer.loss_weight=0",
        "model.family=gemma4_text model.qk_norm=true model.gemma4.layer_embedding_size=16",
        f"model.family=gemma4_text model.qk_norm=true {EXPERTS}",
        f"{ALL_TO_ALL} model.num_query_groups=1",
        "train.precision=fp8",
        f"train.precision=fp8 {EXPERTS}",
        "train.precision=fp8 finetune.name=lora parallel.tensor=2 parallel.sequence=true",
    ],
)
@pytest.mark.slow_after(5)
def test_a_layer_keeps_what_the_estimate_says(two_ranks, tmp_path, overrides):
    config = small_config(
        tmp_path, "parallel.nproc=2", "dataset.seq_length=128", *overrides.split()
    )
    keeping = keeping_for(config, "cpu", 4 if config.train.precision == "auto" else 2)
    parts = layer_activations(config, config.description.layers[1], keeping)
    if config.train.recompute == "selective":
        del parts["attention core"]
    tokens = 2 * 128 / config.parallel.context
    saved = statistics.mean(two_ranks.call(saved_by_second_layer, config)) / tokens
    assert sum(parts.values()) == pytest.approx(saved, rel=0.1), "update the blocks' kept_bytes"


@pytest.mark.engine
@pytest.mark.parametrize("groups", [4, 1])
@pytest.mark.slow
@pytest.mark.both_releases
def test_a_layer_on_the_stand_in_npu_keeps_what_the_estimate_says(one_npu, groups):
    settings = "train.device=npu train.precision=bf16 dataset.seq_length=128 model.hidden_size=256"
    config = small_config(None, *settings.split(), f"model.num_query_groups={groups}")
    parts = layer_activations(config, config.description.layers[1], keeping_for(config, "npu", 2))
    (saved,) = one_npu.call(saved_by_second_layer, config)
    assert sum(parts.values()) == pytest.approx(saved / (2 * 128), rel=0.1)


def test_the_chunk_of_logits_is_that_of_the_loss():
    from launcher.model.loss import output_layer

    assert output_layer.CHUNK_ELEMENTS == CHUNK_ELEMENTS


@settings(max_examples=40)
@given(
    layers=st.lists(st.integers(1, 6), min_size=2, max_size=6),
    micro_batches=st.integers(1, 8),
    recompute=st.sampled_from(["none", "full"]),
)
def test_no_stage_needs_more_than_the_one_reported(layers, micro_batches, recompute):
    config = Config(
        model={"num_layers": sum(layers)},
        parallel={"pipeline": len(layers), "layers_per_stage": layers},
        train={"micro_batch_size": 1, "global_batch_size": micro_batches, "recompute": recompute},
    )
    stages = enumerate(layers_of_stages(config))
    totals = [_memory(config, stage, Counter(own), "cuda", "bf16").total for stage, own in stages]
    assert estimate_memory(config, "cuda", "bf16").total == max(totals)

"""The one table of patches. Targets are text, so selecting patches imports nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from launcher.releases import is_before, megatron_release

if TYPE_CHECKING:
    from launcher.schema import Config

# "before" Megatron is imported and from then on, only "during" its import, or "after" it.
Phase = Literal["before", "during", "after"]


@dataclass(frozen=True)
class Patch:
    name: str
    reason: str
    # "module:attribute", "package.*:attribute" for each loaded module that has the attribute,
    # or "module" for what importing it gives.
    targets: tuple[str, ...]
    # "module:function". Given the original (for an import, the name), it returns the stand-in.
    replacement: str
    condition: Callable[["Config", str], bool]
    phase: Phase = "after"


def _on_cpu(config: "Config", device: str) -> bool:
    return device == "cpu"


def _may_build_experts(config: "Config") -> bool:
    """A teacher may have them, whatever the student is."""
    return config.model.moe is not None or config.finetune.teacher is not None


PATCHES = (
    Patch(
        name="hide_cuda_extensions",
        reason="Megatron picks up Transformer Engine and Apex on any device, and they need CUDA.",
        targets=("transformer_engine", "apex"),
        replacement="launcher.engine.imports:hidden",
        condition=lambda config, device: device != "cuda",
        phase="before",
    ),
    Patch(
        name="hide_broken_extensions",
        reason="Megatron survives only ImportError, so an extension that raises is hidden from it.",
        targets=("transformer_engine", "apex"),
        replacement="launcher.engine.imports:hidden_if_broken",
        condition=lambda config, device: device == "cuda",
        phase="before",
    ),
    Patch(
        name="cuda_calls_to_npu",
        reason="Megatron calls torch.cuda and NCCL. torch_npu redirects them to NPU and HCCL.",
        targets=("torch_npu.contrib.transfer_to_npu",),
        replacement="launcher.engine.imports:imported_once",
        condition=lambda config, device: device == "npu",
        phase="before",
    ),
    Patch(
        name="skip_logger_imports",
        reason="Megatron's timers import W&B and TensorBoard, which is slow, and we use no timers.",
        targets=("wandb", "torch.utils.tensorboard"),
        replacement="launcher.engine.imports:hidden",
        condition=lambda config, device: True,
        phase="during",
    ),
    Patch(
        name="import_without_triton",
        reason="From 0.19 Megatron imports Triton, which a CPU build of torch does not bring.",
        targets=(
            "megatron.core.transformer.moe.ops.paged_stash",
            "megatron.core.ssm.ops.common.causal_conv1d_varlen",
        ),
        replacement="launcher.engine.imports:without_triton_kernels",
        condition=lambda config, device: not is_before("0.19") and find_spec("triton") is None,
        phase="before",
    ),
    Patch(
        name="import_0_18_without_triton",
        reason="Megatron 0.18 has its Triton kernels inside the module that uses them.",
        targets=("megatron.core.transformer.moe.paged_stash",),
        replacement="launcher.engine.imports:without_triton_kernels",
        condition=lambda config, device: (
            megatron_release() == (0, 18) and find_spec("triton") is None
        ),
        phase="before",
    ),
    Patch(
        name="no_compiled_helpers",
        reason="Megatron wraps small functions in torch.compile, which is slow to start off CUDA.",
        targets=("torch:compile",),
        replacement="launcher.engine.imports:without_compiling",
        condition=lambda config, device: device != "cuda",
        phase="during",
    ),
    Patch(
        name="cuda_calls_to_cpu",
        reason="Megatron names CUDA outright. Its modules get a torch that answers with the CPU.",
        targets=("megatron.core.*:torch",),
        replacement="launcher.engine.on_cpu:torch_without_cuda",
        condition=_on_cpu,
    ),
    Patch(
        name="cpu_random_state",
        reason="Dropout and recompute restore CUDA's generator. On CPU it must be torch's own.",
        targets=("megatron.core.tensor_parallel.random:_set_cuda_rng_state",),
        replacement="launcher.engine.replacements:set_cpu_random_state",
        condition=_on_cpu,
    ),
    Patch(
        name="npu_random_state",
        reason="Dropout and recompute restore CUDA's generator. On NPU it must be torch_npu's.",
        targets=("megatron.core.tensor_parallel.random:_set_cuda_rng_state",),
        replacement="launcher.engine.replacements:set_npu_random_state",
        condition=lambda config, device: device == "npu",
    ),
    Patch(
        name="shared_cpu_groups",
        reason="Megatron makes some 20 process groups of the same ranks; on gloo each has threads.",
        targets=("megatron.core.parallel_state:create_group",),
        replacement="launcher.engine.on_cpu:sharing_equal_groups",
        condition=_on_cpu,
    ),
    Patch(
        name="cpu_expert_splits",
        reason="The expert dispatcher needs split sizes as arrays, and converts only CUDA ones.",
        targets=("megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu",),
        replacement="launcher.engine.on_cpu:host_copy",
        condition=lambda config, device: device == "cpu" and _may_build_experts(config),
    ),
    Patch(
        name="cpu_uneven_gather",
        reason="Tensor ranks send their experts unequal numbers of tokens, which gloo refuses.",
        targets=("megatron.core.tensor_parallel.mappings:_gather_along_first_dim",),
        replacement="launcher.engine.on_cpu:gathering_uneven_parts",
        condition=lambda config, device: (
            device == "cpu" and config.parallel.expert > 1 and config.parallel.tensor > 1
        ),
    ),
    Patch(
        name="views_in_compiled_layers",
        reason="Megatron's layer cuts its output off from its base, which cannot be compiled.",
        targets=("megatron.core.transformer.transformer_layer:make_viewless_tensor",),
        replacement="launcher.engine.replacements:unless_compiling",
        condition=lambda config, device: config.train.compiles_on(device),
    ),
    Patch(
        name="no_spans_in_compiled_layers",
        reason="From 0.20 a layer tells its number to telemetry, so each would be compiled anew.",
        targets=("megatron.core.transformer.transformer_layer:_otel_managed_span",),
        replacement="launcher.engine.replacements:no_span",
        condition=lambda config, device: config.train.compiles_on(device) and not is_before("0.20"),
    ),
    Patch(
        name="router_without_transformer_engine",
        reason="Megatron 0.16's router reads a name that exists only with Transformer Engine.",
        targets=("megatron.core.transformer.moe.router:router_gating_linear",),
        replacement="launcher.engine.replacements:plain_router_gating",
        condition=lambda config, device: _may_build_experts(config) and is_before("0.17"),
    ),
)


def select_patches(config: "Config", device: str) -> list[Patch]:
    return [patch for patch in PATCHES if patch.condition(config, device)]

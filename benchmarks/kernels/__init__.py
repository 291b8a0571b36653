"""What one layer launches on an H100, compiled and not. It needs Triton, and no GPU."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from typing import TYPE_CHECKING, Any

from benchmarks.harness import Result, named_shape

if TYPE_CHECKING:
    from benchmarks.kernels.layer import Tally

TOKENS = 4096
DENSE = named_shape("qwen3_600m")
# As many active parameters as the dense layer has.
MIXTURE = DENSE | {"moe": {"num_experts": 128, "top_k": 8, "ffn_hidden_size": 384}}
# Each has its model, its precision, and its micro-batches in a step.
LAYERS = {
    "dense": (DENSE, "bf16", 1),
    "FP8": (DENSE, "fp8", 1),
    "FP8, with the weights cast by an earlier micro-batch": (DENSE, "fp8", 2),
    "128 experts": (MIXTURE, "bf16", 1),
}


def sections(layer: str, compiles: bool) -> dict[str, Any]:
    model, precision, rows = LAYERS[layer]
    batch = {"micro_batch_size": 1, "global_batch_size": rows}
    return {
        "model": model | {"num_layers": 1, "vocab_size": 512},
        "dataset": {"seq_length": TOKENS},
        "train": batch | {"steps": 1, "precision": precision, "compile": compiles},
    }


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """Torch and the launcher keep what they have learned of the pretended device."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def _launches(layer: str, compiled: "Tally", plain: "Tally") -> Result:
    detail = {
        "launches": compiled.launches,
        "peer_launches": plain.launches,
        "megabytes": compiled.bytes_moved / 1e6,
        "peer_megabytes": plain.bytes_moved / 1e6,
    }
    return Result(
        f"launches, {layer}", "uncompiled", plain.launches / compiled.launches, None, detail
    )


def cases(device: str) -> Iterator[Result]:
    if find_spec("triton") is None:
        raise RuntimeError("This needs a build of torch for CUDA, which brings Triton.")
    from benchmarks.kernels.layer import tally_layer, tally_loss

    tallies = [in_new_process(tally_loss, DENSE["vocab_size"])]
    for layer in LAYERS:
        compiled, plain = (in_new_process(tally_layer, sections(layer, on)) for on in (True, False))
        tallies.append(compiled)
        yield _launches(layer, compiled, plain)
    built = [kernel for tally in tallies for kernel in tally.built]
    for part in ("rope", "SwiGLU", "casts to FP8", "the loss"):
        own = [kernel for kernel in built if part in kernel.parts]
        good = [each for each in own if each.load_bytes == 16 and not each.divides_in_64_bits]
        detail = {
            "kernels": len(own),
            "narrowest_load_bytes": min(each.load_bytes for each in own),
            "with_64_bit_division": sum(each.divides_in_64_bits for each in own),
        }
        case = f"16-byte loads and no 64-bit division, {part}"
        yield Result(case, "all its kernels", len(good) / len(own), 1.0, detail)

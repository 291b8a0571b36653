"""Peak memory of the pretraining and SFT cases. Peers keep glibc's defaults, their smallest."""

from collections.abc import Iterator

from benchmarks import pretrain, sft
from benchmarks.contenders import compare_memory, ours, peak_gigabytes
from benchmarks.harness import Result

# The optimizer's state exists from the second step on.
PRETRAINING_STEPS = 2


def cases(device: str) -> Iterator[Result]:
    on_cpu = device == "cpu"
    rows, steps, setting = sft.sample_rows(sft.ROUNDS), sft.ROUNDS + 1, "one row at a time"
    with sft.our_sections(rows, sft.micro_batch(device)) as sections:
        our_peak = peak_gigabytes(device, (ours, sections), steps)
    peak = peak_gigabytes(device, (sft.trl, rows, setting, sft.precision(device), False), steps)
    yield compare_memory("SFT, memory", f"TRL, {setting}", our_peak, peak, 1.0 if on_cpu else None)

    our_peak = peak_gigabytes(device, (ours, pretrain.sections(device)), PRETRAINING_STEPS)
    peers = [("transformers", pretrain.transformers_llama, None)]
    if pretrain.megatron_is_a_peer(device):
        peers.append(("stock Megatron", pretrain.stock_megatron, 2.0 if on_cpu else None))
    for name, peer, target in peers:
        peak = peak_gigabytes(device, (peer, False, pretrain.sections(device)), PRETRAINING_STEPS)
        yield compare_memory("pretraining, memory", name, our_peak, peak, target)

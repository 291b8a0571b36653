"""Our faster precision against a peer's best setting: a dense model, many experts, and SFT."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from benchmarks import families, pretrain, sft
from benchmarks.contenders import Entrant, compare, compare_memory, ours, peak_gigabytes, race
from benchmarks.harness import Result, lacks_bf16, precisions

# Single steps vary by a quarter. SFT races many more settings, and so fewer rounds.
PRETRAINING_ROUNDS = 15
SFT_ROUNDS = 5
MANY_EXPERTS = {
    "model_type": "qwen3_moe",
    "vocab_size": 8192,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 128,
    "moe_intermediate_size": 96,
    "num_experts_per_tok": 8,
}


def _best_against_best(
    device: str,
    case: str,
    own: dict[str, Entrant],
    peers: dict[str, Entrant],
    rounds: int,
    target: float,
) -> Result:
    """The lowest ratio against any of `peers`, which race one by one so that memory suffices."""
    results = []
    for name, peer in peers.items():
        costs = race(device, own | {name: peer}, rounds)
        precision = min(own, key=lambda each: statistics.median(costs[each]))
        own = {precision: own[precision]}
        goal = target if device == "cpu" else None
        results.append(compare(case, name, costs[precision], costs[name], goal))
    lowest = min(results, key=lambda result: result.ratio)
    others = {f"against {each.peer}": each.ratio for each in results if each is not lowest}
    lowest.detail.update(precision=precision, **others)
    return lowest


def _pretraining(device: str, case: str, config: dict[str, Any], target: float) -> Result:
    own = {precision: families.our_entrant(config, precision) for precision in precisions(device)}
    peers: dict[str, Entrant] = {}
    for precision in precisions(device):
        peers |= families.peer_entrants(config, precision)
    return _best_against_best(device, f"{case}, tokens/s", own, peers, PRETRAINING_ROUNDS, target)


def _fine_tuning(device: str) -> Iterator[Result]:
    rows = sft.sample_rows(SFT_ROUNDS)
    peers: dict[str, Entrant] = {
        f"TRL, {precision}, {setting}": (sft.trl, rows, setting, precision, True)
        for precision in precisions(device)
        for setting in sft.TRL_SETTINGS
    }
    with ExitStack() as stack:
        own: dict[str, Entrant] = {
            precision: (ours, stack.enter_context(sft.our_sections(rows, {"precision": precision})))
            for precision in precisions(device)
        }
        speed = _best_against_best(device, "SFT, real tokens/s", own, peers, SFT_ROUNDS, 1.6)
        yield speed
        our_peak = peak_gigabytes(device, own[speed.detail["precision"]], SFT_ROUNDS + 1)
    # With glibc's defaults, TRL is at its smallest.
    peak = peak_gigabytes(device, (*peers[speed.peer][:-1], False), SFT_ROUNDS + 1)
    yield compare_memory(
        "SFT, memory", speed.peer, our_peak, peak, 1.0 if device == "cpu" else None
    )


def cases(device: str) -> Iterator[Result]:
    lacks_bf16(device, "The best settings in bf16")
    yield _pretraining(device, "SmolLM2-135M on rows of 1024", pretrain.SMOLLM2_CONFIG, 1.6)
    yield _pretraining(device, "128 experts", MANY_EXPERTS, 1.5)
    yield from _fine_tuning(device)

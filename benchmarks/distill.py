"""Three epochs of distillation, against the best setting of a transformers loop with a teacher.

SmolLM2-135M-Instruct is both teacher and student. Each run has a process of its own. The clock
starts when the tokens, the student and its optimizer stand. It runs through loading the teacher,
our pass of it, and the last update. The faster of two runs counts, as our first on a machine also
compiles the CPU's kernels.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import psutil

from benchmarks.contenders import Contender, Step, Trainer, our_loop
from benchmarks.harness import Result, lacks_bf16, precisions
from benchmarks.sft import BATCH, MODEL, our_sections, sample_rows

EPOCHS, STEPS_IN_EPOCH, ROUNDS = 3, 3, 2
TEMPERATURE, WEIGHT, TOP_K = 2.0, 0.5, 64
IGNORED = -100


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


class Setting(NamedTuple):
    """Under bf16 the student has autocast, and the teacher's weights are bf16 too."""

    precision: str
    rows_at_a_time: int
    top_k: int | None


def _top_k_divergence(theirs: Any, ours: Any, top_k: int) -> Any:
    """Of log-probabilities. As in our loss, all other tokens count as one."""
    import torch

    theirs, ids = theirs.topk(top_k, sorted=False)
    theirs, ours = (
        torch.cat([each, (1 - each.exp().sum(1, keepdim=True)).clamp(min=1e-7).log()], dim=1)
        for each in (theirs, ours.gather(1, ids))
    )
    return (theirs.exp() * (theirs - ours)).sum()


def _our_batches(sections: dict[str, Any], rows_at_a_time: int) -> list[list[Any]]:
    from launcher import Config
    from launcher.data.batches.loader import open_data
    from launcher.data.request import DataRequest

    train = sections["train"] | {"micro_batch_size": rows_at_a_time}
    # The peer pads no further than it must.
    dataset = sections["dataset"] | {"pad_to_multiple_of": 1}
    config = Config(**sections | {"train": train, "dataset": dataset})
    with closing(open_data(DataRequest.from_config(config))) as data:
        return list(islice(data.train_steps(), data.total_steps))


@contextmanager
def peer(device: str, sections: dict[str, Any], setting: Setting, steps: int) -> Iterator[Step]:
    """It makes logits only for the trained tokens. Padding comes last, so it needs no mask."""
    import torch
    from torch.nn.functional import cross_entropy, kl_div
    from transformers import AutoModelForCausalLM

    from launcher.engine.on_cpu import keep_freed_memory

    keep_freed_memory()
    batches_of_steps = _our_batches(sections, setting.rows_at_a_time)[:steps]
    is_bf16 = setting.precision == "bf16"

    def load(dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)

    student = load(torch.float32).train()
    # A step that moves nothing allocates the optimizer's state.
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-5, weight_decay=0, fused=True)
    for parameter in student.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()

    def loss_sum(teacher: Any, ids: Any, labels: Any) -> Any:
        def logits(model: Any) -> Any:
            with torch.autocast(device, torch.bfloat16, enabled=is_bf16):
                hidden = model.model(ids, use_cache=False).last_hidden_state
                return model.lm_head(hidden[labels != IGNORED]).float()

        with torch.no_grad():
            wanted = (logits(teacher) / TEMPERATURE).log_softmax(1)
        found = logits(student)
        soft = (found / TEMPERATURE).log_softmax(1)
        if setting.top_k is None:
            divergence = kl_div(soft, wanted, reduction="sum", log_target=True)
        else:
            divergence = _top_k_divergence(wanted, soft, setting.top_k)
        entropy = cross_entropy(found, labels[labels != IGNORED], reduction="sum")
        return WEIGHT * TEMPERATURE**2 * divergence + (1 - WEIGHT) * entropy

    def run() -> int:
        teacher, tokens = load(torch.bfloat16 if is_bf16 else torch.float32), 0
        for batches in batches_of_steps:
            count = sum(int((batch["labels"] != IGNORED).sum()) for batch in batches)
            for batch in batches:
                ids, labels = (batch[key].to(device) for key in ("input_ids", "labels"))
                (loss_sum(teacher, ids, labels) / count).backward()
                tokens += int(batch["lengths"].sum())
            torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return tokens

    yield run


@contextmanager
def ours(device: str, precision: str) -> Iterator[Step]:
    """With a new cache, so that the teacher's pass is made."""
    distill = {"teacher": MODEL, "temperature": TEMPERATURE, "weight": WEIGHT, "top_k": TOP_K}
    finetune = {"finetune": {"name": "distill", "distill": distill}}
    with _sections(precision) as sections, our_loop(device, sections | finetune) as loop:
        from launcher.train.start.reference import Reference

        def run() -> int:
            Reference(loop.config, loop.state.rank, loop.data, None).hand_to(loop.passes)
            steps = islice(loop.data.train_steps(), loop.data.total_steps)
            return sum(loop.train_step(*each)[0].tokens for each in enumerate(steps, start=1))

        yield run


def _sections(precision: str) -> Any:
    return our_sections(sample_rows(STEPS_IN_EPOCH - 1), {"epochs": EPOCHS, "precision": precision})


def _cost(trainer: Trainer, *arguments: Any) -> tuple[Cost, int]:
    """And the tokens that it trained on."""
    with closing(Contender(trainer, *arguments)) as contender:
        cpu_times: Callable[[], Any] = psutil.Process(contender.pid).cpu_times
        started, cpu_before = time.perf_counter(), sum(cpu_times()[:2])
        contender()
        seconds, cpu_seconds = time.perf_counter() - started, sum(cpu_times()[:2]) - cpu_before
        return Cost(seconds, cpu_seconds), contender.tokens[0]


def _best_setting(device: str, sections: dict[str, Any]) -> Setting:
    """One choice after the other, each tried for two steps."""
    tried: dict[Setting, float] = {}
    best = Setting(precisions(device)[0], 1, TOP_K)
    choices: dict[str, Any] = {
        "precision": precisions(device),
        "rows_at_a_time": (1, BATCH),
        "top_k": (TOP_K, None),
    }
    for name, values in choices.items():
        for setting in {best._replace(**{name: value}) for value in values} - tried.keys():
            cost = _cost(peer, device, sections, setting, 2)[0]
            tried[setting] = cost.cpu_seconds if device == "cpu" else cost.seconds
        best = min(tried.items(), key=itemgetter(1))[0]
    return best


def cases(device: str) -> Iterator[Result]:
    lacks_bf16(device, "Distillation in bf16")
    own, theirs = [], []
    with _sections("fp32") as sections:
        setting = _best_setting(device, sections)
        for _ in range(ROUNDS):
            own.append(_cost(ours, device, setting.precision))
            theirs.append(_cost(peer, device, sections, setting, EPOCHS * STEPS_IN_EPOCH))
    (best, tokens), (peers, peer_tokens) = min(own), min(theirs)
    if tokens != peer_tokens:
        raise RuntimeError(f"we trained on {tokens} tokens, and the peer on {peer_tokens}")
    name = "transformers, " + ", ".join(f"{k}={v}" for k, v in setting._asdict().items())
    detail = {"tokens": tokens, "seconds": best.seconds, "peer_seconds": peers.seconds}
    detail["ratio of CPU seconds"] = peers.cpu_seconds / best.cpu_seconds
    target = 1.4 if device == "cpu" else None
    yield Result("Distillation, three epochs", name, peers.seconds / best.seconds, target, detail)

"""Trainers in processes of their own, so that none sees another's patches, heap or memory."""

import multiprocessing
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.harness import Result, alternate, median_ratio

# Takes one optimizer step, and returns the real tokens in it.
Step = Callable[[], int]
Trainer = Callable[..., AbstractContextManager[Step]]
# A trainer, and its arguments after the device.
Entrant = tuple[Trainer, *tuple[Any, ...]]

SMOLLM2_135M = {
    "name": "smollm2_135m",
    "num_layers": 30,
    "hidden_size": 576,
    "num_heads": 9,
    "num_query_groups": 3,
    "ffn_hidden_size": 1536,
    "vocab_size": 49152,
}


class Contender:
    """Calling it takes one step."""

    def __init__(self, trainer: Trainer, device: str, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, trainer, device, arguments))
        self._process.start()
        theirs.close()
        self._pipe.recv()
        self.pid = self._process.pid
        self.tokens: list[int] = []
        self.peak_gigabytes = 0.0

    def __call__(self) -> None:
        self._pipe.send("step")
        tokens, self.peak_gigabytes = self._pipe.recv()
        self.tokens.append(tokens)

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, trainer: Trainer, device: str, arguments: tuple[Any, ...]) -> None:
    sys.stdout = sys.stderr
    import torch

    with trainer(device, *arguments) as step:
        pipe.send("ready")
        while pipe.recv():
            tokens = step()
            if device == "cuda":
                torch.cuda.synchronize()
                peak = torch.cuda.max_memory_allocated()
            else:
                unit = 1 if sys.platform == "darwin" else 1024
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
            pipe.send((tokens, peak / 1e9))


def race(device: str, entrants: Mapping[str, Entrant], rounds: int) -> dict[str, list[float]]:
    """Each entrant's seconds for a token, in each round after a first that warms it up."""
    with ExitStack() as stack:
        contenders = {
            name: stack.enter_context(closing(Contender(trainer, device, *arguments)))
            for name, (trainer, *arguments) in entrants.items()
        }
        seconds = alternate(contenders, rounds)
    return {
        name: [took / tokens for took, tokens in zip(seconds[name], who.tokens[1:], strict=True)]
        for name, who in contenders.items()
    }


def compare(
    case: str, peer: str, our_costs: list[float], peer_costs: list[float], target: float | None
) -> Result:
    """The result of two entrants of one race."""
    detail = {
        "tokens_per_s": 1 / statistics.median(our_costs),
        "peer_tokens_per_s": 1 / statistics.median(peer_costs),
    }
    return Result(case, peer, median_ratio(peer_costs, our_costs), target, detail)


def peak_gigabytes(device: str, entrant: Entrant, steps: int) -> float:
    trainer, *arguments = entrant
    with closing(Contender(trainer, device, *arguments)) as contender:
        for _ in range(steps):
            contender()
    return contender.peak_gigabytes


def compare_memory(
    case: str, peer: str, our_peak: float, peer_peak: float, target: float | None
) -> Result:
    detail = {"gigabytes": our_peak, "peer_gigabytes": peer_peak}
    return Result(case, peer, peer_peak / our_peak, target, detail)


@contextmanager
def our_loop(device: str, sections: dict[str, Any]) -> Iterator[Any]:
    from launcher import Config
    from launcher.engine.rank import start_rank

    config = Config(
        **sections | {"train": sections["train"] | {"device": device}},
        optimizer={"name": "adamw", "lr": 1e-5, "clip_grad": 1.0},
    )
    with start_rank(config) as rank, tempfile.TemporaryDirectory() as folder:
        from launcher.train.loop import Loop
        from launcher.train.session import open_rank_data
        from launcher.train.state.local_model import LocalModel
        from launcher.train.state.progress import Progress

        data = open_rank_data(config, rank)
        yield Loop(LocalModel(config, rank), data, Progress(data.fingerprint), Path(folder))


@contextmanager
def ours(device: str, sections: dict[str, Any]) -> Iterator[Step]:
    with our_loop(device, sections) as loop:
        stream = enumerate(loop.data.train_steps(), start=1)
        yield lambda: loop.train_step(*next(stream))[0].tokens


@contextmanager
def transformers_model(
    device: str, config: dict[str, Any], length: int, precision: str, setting: dict[str, str]
) -> Iterator[Step]:
    """A plain loop on one row. Weights are fp32, and bf16 means autocast."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from launcher.engine.on_cpu import keep_freed_memory

    keep_freed_memory()
    shape = AutoConfig.for_model(**config, use_cache=False)
    model = AutoModelForCausalLM.from_config(shape, **setting).to(device)
    update, ids = torch_update(model), torch.randint(256, (1, length), device=device)

    def step() -> int:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = model(ids, labels=ids).loss
        update(loss)
        return length

    yield step


def torch_update(model: Any) -> Callable[[Any], None]:
    """Backward, clipping and torch's fastest AdamW."""
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def update(loss: Any) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update

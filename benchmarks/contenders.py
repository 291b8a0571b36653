"""Trainers in processes of their own, so that none sees another's patches, heap or memory."""

import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# Takes one optimizer step, and returns the real tokens in it.
Step = Callable[[], int]
Trainer = Callable[..., AbstractContextManager[Step]]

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


@contextmanager
def our_loop(device: str, sections: dict[str, Any]) -> Iterator[Any]:
    from launcher import Config
    from launcher.engine.rank import start_rank

    config = Config(
        **sections | {"train": sections["train"] | {"device": device}},
        optimizer={"name": "adamw", "lr": 1e-5, "clip_grad": 1.0},
    )
    with start_rank(config) as rank, tempfile.TemporaryDirectory() as folder:
        from launcher.train.local_model import LocalModel
        from launcher.train.loop import Loop
        from launcher.train.progress import Progress
        from launcher.train.session import open_rank_data

        data = open_rank_data(config, rank)
        yield Loop(LocalModel(config, rank), data, Progress(data.fingerprint), Path(folder))


@contextmanager
def ours(device: str, sections: dict[str, Any]) -> Iterator[Step]:
    with our_loop(device, sections) as loop:
        stream = enumerate(loop.data.train_steps(), start=1)
        yield lambda: loop.train_step(*next(stream))[0].tokens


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

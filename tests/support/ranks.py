"""Rank processes that serve many tests, because each takes seconds to import Megatron."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from importlib import import_module
from itertools import count
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from launcher.errors import TrainingError, UserError
from tests.support.stand_in import stand_in_variables

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 800


def run_training(config, rank):
    from launcher.train.ranks.stopping import StopRequest
    from launcher.train.session import train

    return train(config, rank, StopRequest())


class RankPool:
    def __init__(self, size, device="cpu"):
        self.size, self.device = size, device
        self._processes, self._pipes = [], []

    def train(self, config):
        return self.call(run_training, config)[0]

    def call(self, function, config, *arguments):
        """Each rank's `function(config, rank, *arguments)`. It must be top-level in its module."""
        assert config.parallel.world_size == self.size
        if not self._processes:
            self._start()
        values = config.model_dump(mode="json")
        if values["train"]["device"] == "auto":
            values["train"]["device"] = self.device
        for pipe in self._pipes:
            pipe.send_bytes(
                pickle.dumps(
                    (function.__module__, function.__name__, (values, config.implied), arguments)
                )
            )
        try:
            outcomes = self._collect()
        except BaseException:
            self.close()
            raise
        for outcome in outcomes:
            if isinstance(outcome, UserError | TrainingError):
                raise outcome
        return outcomes

    def _collect(self):
        outcomes = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in outcomes]:
            has_failure = any(isinstance(each, Exception) for each in outcomes.values())
            ready = wait(waiting, 30 if has_failure else PATIENCE_SECONDS)
            assert ready, f"a rank hangs; the others gave {list(outcomes.values())}"
            for pipe in ready:
                outcomes[pipe] = pipe.recv()
                if isinstance(outcomes[pipe], RuntimeError):
                    raise outcomes[pipe]
        return [outcomes[pipe] for pipe in self._pipes]

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for index in range(self.size):
            ours, theirs = Pipe()
            places = {"RANK": index, "LOCAL_RANK": index, "WORLD_SIZE": self.size}
            places["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", max(1, 2 // self.size))
            if self.device == "npu":
                places |= stand_in_variables(devices=self.size)
            arguments = [str(theirs.fileno()), f"{self._folder.name}/store", self.device]
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, *arguments],
                cwd=ROOT,
                env=os.environ | {name: str(value) for name, value in places.items()},
                pass_fds=[theirs.fileno()],
            )
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []


def serve(pipe, store, device):
    gc.disable()
    import torch.distributed as dist

    from launcher import Config
    from launcher.engine.rank import BACKENDS, start_rank

    if device == "npu":
        import_module("torch_npu")
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(BACKENDS[device], f"file://{store}", **place)
    for calls_served in count():
        module, name, values, arguments = pipe.recv()
        try:
            config = Config.restore(*values)
            with start_rank(config) as rank:
                outcome = getattr(import_module(module), name)(config, rank, *arguments)
        except (UserError, TrainingError) as error:
            outcome = error
        except Exception:
            outcome = RuntimeError(f"rank {place['rank']}: {traceback.format_exc()}")
        # Each group has threads, and hundreds of them would choke the machine.
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)
        gc.collect()
        if calls_served == 0:
            # Looking through all that torch and Megatron import takes as long as a short run.
            gc.freeze()
            gc.enable()
        # Plain pickle, because torch would send tensors as shared memory.
        pipe.send_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), *sys.argv[2:])

"""One process of the pool: it answers requests, in JSON, until its parent ends it."""

import faulthandler
import gc
import json
import os
import pkgutil
import sys
import traceback
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

from launcher.devices.choosing import turn_off_fast_kernels
from launcher.devices.variables import device_variables
from launcher.doctor.pool import STACK_SIGNAL
from launcher.errors import TrainingError, UserError
from launcher.launch.job import Failure
from launcher.launch.processes import PARENT_VARIABLE, end_with_parent
from launcher.schema import Config

INNERMOST_CALLS = 8


def answer(
    stack: ExitStack,
    *,
    probe: str,
    values: dict[str, Any],
    arguments: list[Any],
    as_rank: bool,
    plain_torch: bool,
    index: int,
    store: str,
) -> Any:
    """`probe(config, rank, *arguments)`, or without `as_rank`, `probe(config, *arguments)`.

    Under a config for one rank, each process works alone on its own device.
    """
    from launcher.devices.kernels.fallback import without_fallbacks

    config = Config(**values)
    size = config.parallel.world_size
    place = {"RANK": index % size, "LOCAL_RANK": index, "WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(device_variables(config))
    if plain_torch:
        turn_off_fast_kernels()
    if as_rank:
        arguments = [_join(stack, config, index, store), *arguments]
    # Only now, because a probe may import Megatron, which must be patched first.
    with without_fallbacks():
        return pkgutil.resolve_name(probe)(config, *arguments)


def _join(stack: ExitStack, config: Config, index: int, store: str) -> Any:
    import torch
    import torch.distributed as dist

    from launcher.devices.hardware import find_device
    from launcher.engine.rank import BACKENDS, start_rank

    if (size := config.parallel.world_size) > 1:
        device = find_device(config.train.device, index)
        torch.get_device_module(device).set_device(device)
        dist.init_process_group(
            BACKENDS[device.type],
            store=dist.FileStore(store, size),
            rank=index,
            world_size=size,
            timeout=timedelta(minutes=config.parallel.timeout_minutes),
        )
        stack.callback(dist.destroy_process_group)
    return stack.enter_context(start_rank(config))


def serve(pipe: Connection) -> None:
    while True:
        request, stack = json.loads(pipe.recv_bytes()), ExitStack()
        try:
            value = answer(stack, **request)
            # Not after a failure: leaving a process group can wait for ranks that never come.
            stack.close()
            reply = {"value": value}
        except Exception as error:
            reply = _failure(error, request["index"])
        pipe.send_bytes(json.dumps(reply).encode())
        gc.collect()
        if not gc.isenabled():
            gc.freeze()
            gc.enable()


def _failure(error: Exception, index: int) -> dict[str, str]:
    kind, text = Failure.of(error, str(index)).kind, str(error)
    if not isinstance(error, UserError | TrainingError):
        calls = "".join(traceback.format_tb(error.__traceback__, -INNERMOST_CALLS))
        text = f"rank {index}: {type(error).__name__}: {text}\n{calls}"
    return {"kind": kind, "error": text}


if __name__ == "__main__":
    end_with_parent(int(os.environ.pop(PARENT_VARIABLE)))
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    # The first request imports Megatron, whose many objects the collector need never look at.
    gc.disable()
    serve(Connection(int(sys.argv[1])))

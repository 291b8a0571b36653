"""The update on CPU: one pass for the norms and one for all the rest, on torch's threads."""

import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.optim.algorithm import Algorithm
from launcher.optim.kernels.base import (
    CompiledKernel,
    SlotWithState,
    StorageFormat,
    cut_into_blocks,
)
from launcher.optim.kernels.cpu_code import (
    BLOCK_SIZE,
    Code,
    KernelCall,
    compile_sums,
    compile_update,
)

# Below this, waking another thread costs more than it saves.
ELEMENTS_PER_THREAD = 1 << 17


class CpuKernel(CompiledKernel):
    """Blocks have fixed bounds and their sums a fixed order, so threads can't change a bit."""

    def __init__(
        self, algorithm: Algorithm, pieces: Sequence[SlotWithState], layout: StorageFormat
    ) -> None:
        super().__init__(algorithm, pieces, layout)
        self._update = compile_update(self.types, self.program)

        sizes = self.sizes
        owner, self._first_blocks = cut_into_blocks(sizes, BLOCK_SIZE)
        first = (np.arange(len(owner)) - self._first_blocks[owner]) * BLOCK_SIZE
        self._blocks = np.stack([owner, first, np.minimum(sizes[owner] - first, BLOCK_SIZE)], 1)
        self._factors = np.zeros((len(pieces), 2), np.float32)
        self._coefficients = np.zeros(len(self.program.coefficient_names), np.float32)
        self._sums = np.zeros((len(owner), 3))
        tables = (self._blocks, self.addresses, self._factors, self._coefficients, self._sums)
        self._job = KernelCall(0, len(owner), *(table.ctypes.data for table in tables))
        self._most_threads = max(1, int(sizes.sum()) // ELEMENTS_PER_THREAD)

    def sums(self, with_weights: bool) -> Tensor:
        self._run(compile_sums(self.types, with_weights))
        return torch.from_numpy(np.add.reduceat(self._sums, self._first_blocks))

    def launch(self, coefficients: list[float], factors: np.ndarray) -> None:
        self._coefficients[:] = coefficients
        self._factors[:] = factors
        self._run(self._update)

    def _run(self, code: Code) -> None:
        self._job.next_block = 0
        job = ctypes.addressof(self._job)
        threads = min(torch.get_num_threads(), self._most_threads)
        if threads == 1:
            code.run(job)
        elif run_in_team := _openmp_team():
            run_in_team(code.run, job, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(code.run, [job] * threads))


@functools.cache
def _openmp_team() -> Any:
    """Entry to torch's own OpenMP threads. A second pool would fight them while they spin."""
    run_in_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if run_in_team:
        run_in_team.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        run_in_team.restype = None
    return run_in_team

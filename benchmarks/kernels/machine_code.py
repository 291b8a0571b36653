"""Builds a kernel that Inductor wrote for sm_90, and reads its PTX."""

import math
import re
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import triton
from torch._inductor.codecache import PyCodeCache
from triton.backends.compiler import GPUTarget

SM_90 = GPUTarget("cuda", 90, 32)
# Such as `ld.global.L1::evict_last.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd9 + 0 ]`.
LOAD = re.compile(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[a-z](\d+)\s.*\[\s*(%rd\d+)")
# A pipelined loop loads into shared memory: `cp.async.cg.shared.global [ %r1 ], [ %rd2 ], 0x10`.
COPY = re.compile(r"cp\.async\.c[ag]\S*\s+\[.*?\], \[\s*(%rd\d+).*?\], (\w+)")
ARGUMENT = re.compile(r"(%rd\d+), \[?\w+_param_(\d+)")


class Build(NamedTuple):
    """A kernel with one choice of block sizes."""

    # For each tensor, the size of the loads that fetch most of its bytes.
    load_bytes: dict[str, int]
    divides_in_64_bits: bool


def _pointers(ptx: str, arguments: list[str]) -> dict[str, set[str]]:
    """For each 64-bit register, the tensors whose address it may be computed from."""
    origins: dict[str, set[str]] = defaultdict(set)
    for register, number in ARGUMENT.findall(ptx):
        if "ptr" in (name := arguments[int(number)]):
            origins[register].add(name)
    # The first register of an instruction is written, and the others are read.
    lines = (line for line in ptx.splitlines() if "[" not in line or "ld.param" in line)
    steps = [registers for line in lines if (registers := re.findall(r"%rd\d+", line))]
    is_growing = True
    while is_growing:
        is_growing = False
        for written, *read in steps:
            new = set().union(*(origins[each] for each in read)) - origins[written]
            origins[written] |= new
            is_growing |= bool(new)
    return origins


def read_ptx(ptx: str, arguments: list[str]) -> Build:
    origins, loads = _pointers(ptx, arguments), defaultdict(list)
    found = [
        (address, int(lanes or 1) * int(bits) // 8) for lanes, bits, address in LOAD.findall(ptx)
    ]
    found += [(address, int(size, 0)) for address, size in COPY.findall(ptx)]
    for address, size in found:
        # An address that has passed through shared memory may be any tensor's.
        for name in origins[address] or arguments:
            loads[name].append(size)
    # Not the narrowest: the loss also looks up one logit in each row.
    usual = {
        name: max(sorted(sizes), key=lambda size: size * sizes.count(size))
        for name, sizes in loads.items()
    }
    return Build(usual, bool(re.search(r"\b(div|rem)\.[su]64", ptx)))


class TritonKernel:
    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source.replace("triton_helpers.set_driver_to_gpu()", "")

    @cached_property
    def _autotuner(self) -> Any:
        return getattr(PyCodeCache.load(self.source), self.name)

    @property
    def argument_names(self) -> list[str]:
        return list(self._autotuner.fn.arg_names)

    @property
    def places(self) -> int:
        """How many its loops visit, rounded up."""
        return math.prod(self._autotuner.size_hints.values())

    @cached_property
    def builds(self) -> list[Build]:
        """One for each choice that Inductor's autotuner would time on the device."""
        return [self._build(choice) for choice in self._autotuner.configs]

    def _build(self, choice: Any) -> Build:
        facts = self._autotuner.triton_meta
        constants = facts["constants"] | choice.kwargs
        source = triton.compiler.ASTSource(
            self._autotuner.fn, facts["signature"], constants, facts["configs"][0]
        )
        options = {"num_warps": choice.num_warps, "num_stages": choice.num_stages}
        ptx = triton.compile(source, SM_90, options).asm["ptx"]
        return read_ptx(ptx, [name for name in self.argument_names if name not in constants])

"""Lets the tests run the bf16 kernels' C code on a processor without their instructions."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from launcher.devices.kernels.native import library

HEADERS = Path(__file__).with_name("avx512_in_c")


@contextmanager
def runnable_build(dtype):
    build = library.BUILDS[dtype]
    with pytest.MonkeyPatch.context() as patch:
        if not build.runs_here():
            if dtype != torch.bfloat16:
                pytest.skip(f"needs a processor with {build.instructions}")
            in_c = build._replace(flags=(f"-I{HEADERS}", "-Wno-psabi"), runs_here=lambda: True)
            patch.setitem(library.BUILDS, dtype, in_c)
        yield

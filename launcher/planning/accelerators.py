"""The accelerators whose peak speed we know, for `plan`'s time and a run's MFU."""

from typing import NamedTuple

from launcher.planning.flops import FP8_SPEEDUP


class Accelerator(NamedTuple):
    """A model of GPU or NPU."""

    device: str
    # In 16 bits, without sparsity.
    teraflops: float
    has_fp8: bool = True

    def peak_teraflops(self, precision: str) -> float:
        return self.teraflops * (FP8_SPEEDUP if precision == "fp8" else 1)


# NVIDIA's data sheets, as `get_peak_flops` in torchtitan/tools/utils.py quotes them. The 910B's is
# that of verl/utils/flops_counter.py. A variant stands before its plain name.
ACCELERATORS = {
    "A100": Accelerator("cuda", 312, has_fp8=False),
    "H100-PCIe": Accelerator("cuda", 756),
    "H100-NVL": Accelerator("cuda", 835),
    "H100": Accelerator("cuda", 989),
    "H200": Accelerator("cuda", 989),
    "GB200": Accelerator("cuda", 2500),
    "B200": Accelerator("cuda", 2250),
    "910B": Accelerator("npu", 354, has_fp8=False),
}


def accelerator_of(product: str) -> Accelerator | None:
    """From the driver's name for it, such as "NVIDIA H100 PCIe"."""
    words = f"-{product.replace(' ', '-')}-"
    return next((each for name, each in ACCELERATORS.items() if f"-{name}-" in words), None)

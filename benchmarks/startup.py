"""How long a user waits: for a plan, for a config error, and for the demo's first step."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Result, alternate, median_ratio

ROUNDS = 5
# Without W&B and TensorBoard, which Megatron imports when it finds them and a user may not have.
IMPORT_MEGATRON = (
    "import sys; sys.modules.update(wandb=None, tensorboard=None); "
    "import megatron.core.models.gpt; print('imported', flush=True)"
)


def _until_it_prints(word: str, *arguments: str) -> None:
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        printed = any(word in line for line in process.stdout or ())
        process.kill()
    if not printed:
        raise RuntimeError(f"{arguments} never printed {word!r}")


def _launcher(expected_status: int, *arguments: str) -> None:
    result = subprocess.run([sys.executable, "-m", "launcher", *arguments], capture_output=True)
    if result.returncode != expected_status:
        raise RuntimeError(result.stderr.decode())


def _first_step(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        overrides = ("optimizer=fused_ema_adamw", f"train.device={device}", f"run_dir={folder}/run")
        _until_it_prints(" 1/", "-m", "launcher", *overrides)


def cases(device: str) -> Iterator[Result]:
    answers = {
        "plan": partial(_launcher, 0, "plan"),
        "a config error": partial(_launcher, 2, "optimizer.learnig_rate=1"),
    }
    for case, seconds in alternate(answers, ROUNDS).items():
        took = statistics.median(seconds)
        yield Result(case, "under 1 s", 1 / took, 1.0, {"seconds": took})
    importing = partial(_until_it_prints, "imported", "-c", IMPORT_MEGATRON)
    times = alternate({"ours": partial(_first_step, device), "peer": importing}, ROUNDS)
    detail = {f"{who}_seconds": statistics.median(seconds) for who, seconds in times.items()}
    ratio = median_ratio(times["peer"], times["ours"])
    yield Result("start to the demo's first step", "importing Megatron", ratio, 1 / 1.5, detail)

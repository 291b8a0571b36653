"""What checkpoint.mirror costs a run of SmolLM2-135M: python -m benchmarks.mirror URL

It trains a few steps, saves once, and counts the processor time of the copying process. That does
not depend on what else the machine is doing. URL must be an unused place.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.options.checkpoint import CheckpointOptions

RUN = (
    *("model=hf", "model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "dataset.seq_length=1024"),
    *("train.global_batch_size=1", "train.steps=6", "train.eval_batches=0"),
)
POLL_SECONDS = 0.1


def follow(run: psutil.Popen, run_dir: Path) -> list[tuple[float, float, int, bool]]:
    """The time, the copier's processor time and memory, and whether there is a checkpoint."""
    samples = []
    while run.poll() is None:
        with suppress(psutil.Error):
            for child in run.children():
                if "launcher.launch.mirror_process" in child.cmdline():
                    is_saved = any(run_dir.glob("checkpoints/step_*"))
                    used = sum(child.cpu_times()[:2])
                    samples.append((time.monotonic(), used, child.memory_info().rss, is_saved))
        time.sleep(POLL_SECONDS)
    if run.returncode:
        sys.exit(run.returncode)
    return samples


def measure(url: str, overrides: list[str], run_dir: Path) -> dict[str, float]:
    given = [*RUN, *overrides, f"checkpoint.mirror={url}", f"run_dir={run_dir}"]
    run = psutil.Popen([sys.executable, "-m", "launcher", *given], stdout=subprocess.DEVNULL)
    samples = follow(run, run_dir)
    before = [sample for sample in samples if not sample[3]]
    # By then it has started, and has copied the config and the tokenizer.
    idle_from, idle_to = before[len(before) * 2 // 3], before[-1]
    idle_share = (idle_to[1] - idle_from[1]) / (idle_to[0] - idle_from[0])
    copy_seconds = samples[-1][1] - idle_to[1]
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    interval_seconds = (CheckpointOptions().every_minutes or 0) * 60
    return {
        "checkpoint_gigabytes": sum(p.stat().st_size for p in run_dir.glob("checkpoints/*/*"))
        / 1e9,
        "step_seconds": statistics.median(line["passes_seconds"] for line in lines),
        "copy_cpu_seconds": copy_seconds,
        "copy_wall_seconds": samples[-1][0] - idle_to[0],
        "copy_peak_gigabytes": max(sample[2] for sample in samples) / 1e9,
        "idle_percent_of_a_core": 100 * idle_share,
        "percent_of_a_core": 100 * (copy_seconds / interval_seconds + idle_share),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    options, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(options.url, more, Path(scratch, "run")), indent=1))

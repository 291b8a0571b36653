"""python -m benchmarks [NAME ...] [--json] [--output FILE] [--device cuda] [--sft-data FILE]"""

import argparse
import json
import os
import sys
import time
import traceback
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks.harness import SFT_DATA_VARIABLE, Result
from launcher.devices import guess_device

NAMES = (
    "best",
    "update",
    "pretrain",
    "sft",
    "transformers_layers",
    "dpo",
    "nf4",
    "distill",
    "answers",
    "families",
    "memory",
    "overhead",
    "startup",
    "prepare",
)
# These run only when they are named.
FOR_GPUS = ("gpu", "kernels")


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def describe(result: Result) -> str:
    verdict = ""
    if result.target is not None:
        met = result.ratio >= result.target
        verdict = f" (target {result.target:.3g}: {'met' if met else 'MISSED'})"
    details = (
        f"{key} {_rounded(value)}" if isinstance(value, float) else f"{key} {value}"
        for key, value in result.detail.items()
    )
    return f"{result.case}: {result.ratio:.2f}x {result.peer}{verdict}\n    {', '.join(details)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names", nargs="*", help=f"{', '.join(FOR_GPUS)}, or any of the default: {', '.join(NAMES)}"
    )
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(time.strftime("runs/benchmarks/%Y-%m-%d_%H-%M-%S.jsonl")),
        help="the file that gets those lines too; default: a new one in runs/benchmarks",
    )
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--sft-data", help="an Alpaca JSON file; default: rows of Python's manual")
    options = parser.parse_args()
    if unknown := set(options.names) - {*NAMES, *FOR_GPUS}:
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    if options.sft_data:
        os.environ[SFT_DATA_VARIABLE] = os.path.abspath(options.sft_data)
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text("")
    except OSError as error:
        parser.error(f"--output: {error}")
    failed = []
    for name in options.names or NAMES:
        try:
            for result in import_module(f"benchmarks.{name}").cases(guess_device(options.device)):
                line = json.dumps(asdict(result))
                print(line if options.json else describe(result), flush=True)
                with options.output.open("a") as file:
                    print(line, file=file)
        except Exception:
            # A peer or a model may be missing here, which should not cost the other cases.
            traceback.print_exc()
            failed.append(name)
    print(f"The results are in {options.output}", file=sys.stderr)
    if failed:
        raise SystemExit(f"These benchmarks could not run: {', '.join(failed)}")


if __name__ == "__main__":
    main()

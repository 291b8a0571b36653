"""python -m benchmarks [NAME ...] [--json] [--device cuda] [--sft-data FILE]"""

import argparse
import json
import os
import traceback
from dataclasses import asdict
from importlib import import_module

from benchmarks.harness import SFT_DATA_VARIABLE, Result
from launcher.devices import guess_device

NAMES = (
    "best",
    "update",
    "pretrain",
    "sft",
    "dpo",
    "families",
    "memory",
    "overhead",
    "startup",
    "prepare",
)


def describe(result: Result) -> str:
    verdict = ""
    if result.target is not None:
        met = result.ratio >= result.target
        verdict = f" (target {result.target:.3g}: {'met' if met else 'MISSED'})"
    details = (
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in result.detail.items()
    )
    return f"{result.case}: {result.ratio:.2f}x {result.peer}{verdict}\n    {', '.join(details)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; default: all")
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--sft-data", help="an Alpaca JSON file; default: rows of Python's manual")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    if options.sft_data:
        os.environ[SFT_DATA_VARIABLE] = os.path.abspath(options.sft_data)
    failed = []
    for name in options.names or NAMES:
        try:
            for result in import_module(f"benchmarks.{name}").cases(guess_device(options.device)):
                print(json.dumps(asdict(result)) if options.json else describe(result), flush=True)
        except Exception:
            # A peer or a model may be missing here, which should not cost the other cases.
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise SystemExit(f"These benchmarks could not run: {', '.join(failed)}")


if __name__ == "__main__":
    main()

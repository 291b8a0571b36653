"""Runs the checks, shows each as it ends, and makes a report that can be made public."""

import os
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.checkpoint.provenance import package_versions
from launcher.doctor.checks import START, run_check, start
from launcher.doctor.machine import Machine
from launcher.doctor.results import Result
from launcher.hiding import without_secrets
from launcher.units import duration_text

FORMAT_VERSION = 1


def examine(machine: Machine, checks: Mapping[str, Any]) -> dict[str, Any]:
    """The report of these checks, on a machine that has been entered."""
    began = time.monotonic()
    width = max(map(len, [START, *checks]))
    entries: list[dict[str, Any]] = []
    last_ended = began

    def record(name: str, result: Result) -> None:
        nonlocal last_ended
        detail = fit_for_public(result.detail.strip())
        seconds, last_ended = time.monotonic() - last_ended, time.monotonic()
        entry = {"name": name, "status": result.status, "detail": detail}
        entries.append(entry | {"seconds": round(seconds, 1), "measurements": result.measurements})
        first, _, rest = detail.partition("\n")
        status = "FAILED" if result.status == "failed" else result.status
        print(f"{status:<7}  {name:<{width}}  {first}", flush=True)
        if rest:
            print(textwrap.indent(rest, " " * 9), flush=True)

    started = start(machine)
    record(START, started)
    for name, check in checks.items():
        if started.status == "failed":
            record(name, Result("skipped", f"no rank runs here: see {START}"))
        else:
            record(name, run_check(check, machine))
    seconds = time.monotonic() - began
    print(f"\n{_summary(entries, seconds)}")
    return {
        "format_version": FORMAT_VERSION,
        "device": machine.device,
        "ranks": machine.ranks,
        "sizes": "full" if machine.is_full_size else "reduced",
        "devices": machine.devices,
        "versions": package_versions() | machine.device_versions,
        "overrides": machine.settings.given,
        "kernels": machine.kernels,
        "checks": entries,
        "seconds": round(seconds, 1),
    }


def _summary(entries: Sequence[Mapping[str, Any]], seconds: float) -> str:
    names = {
        status: [entry["name"] for entry in entries if entry["status"] == status]
        for status in ("passed", "failed", "skipped")
    }
    counts = ", ".join(f"{len(group)} {status}" for status, group in names.items())
    failures = f" Failed: {', '.join(names['failed'])}." if names["failed"] else ""
    return f"{counts}, in {duration_text(seconds)}.{failures}"


def fit_for_public(text: str) -> str:
    """An error's text can quote anything, also the user's name in the home folder."""
    text = without_secrets(text)
    home = Path(os.path.expanduser("~"))
    return text.replace(f"{home}/", "~/") if home.name else text

"""Runs the checks, shows each as it ends, and makes a report that can be made public."""

import os
import re
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.doctor.checks import START, choose_checks, run_check, start
from launcher.doctor.installation import package_versions
from launcher.doctor.machine import Machine
from launcher.doctor.results import Result
from launcher.doctor.settings import Settings
from launcher.units import duration_text

FORMAT_VERSION = 1
SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH", re.IGNORECASE)
# Shorter values, such as 1 or INFO, are switches, and hiding them would garble the text.
SHORTEST_SECRET = 8


def examine(settings: Settings, only: Sequence[str] = ()) -> dict[str, Any]:
    """The report on this machine. `only` names checks, or groups of them."""
    checks, began = choose_checks(settings, only), time.monotonic()
    width = max(map(len, [START, *checks]))
    entries: list[dict[str, Any]] = []
    last_ended = began

    def record(name: str, result: Result) -> None:
        nonlocal last_ended
        detail = without_secrets(result.detail.strip(), settings.passed_on["env"])
        seconds, last_ended = time.monotonic() - last_ended, time.monotonic()
        entry = {"name": name, "status": result.status, "detail": detail}
        entries.append(entry | {"seconds": round(seconds, 1), "measurements": result.measurements})
        first, _, rest = detail.partition("\n")
        status = "FAILED" if result.status == "failed" else result.status
        print(f"{status:<7}  {name:<{width}}  {first}", flush=True)
        if rest:
            print(textwrap.indent(rest, " " * 9), flush=True)

    with Machine(settings) as machine:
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
        "overrides": settings.given,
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


def without_secrets(text: str, given_variables: Mapping[str, str]) -> str:
    """An error's text can quote anything: variables, addresses with a password, the home folder."""
    secret = [item for item in os.environ.items() if SECRET_NAME.search(item[0])]
    variables = [*secret, *given_variables.items()]
    for name, value in sorted(variables, key=lambda item: -len(item[1])):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    text = re.sub(r"(?<=://)[^/\s@]+@", "", text)
    home = Path(os.path.expanduser("~"))
    return text.replace(f"{home}/", "~/") if home.name else text

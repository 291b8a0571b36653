"""What is installed: versions, devices, the fast paths that are on, and why the others are off."""

import os
from collections.abc import Callable, Iterator

from launcher.checkpoint.provenance import OPTIONAL, REQUIRED, package_versions
from launcher.units import bytes_text

Rows = Iterator[tuple[str, str]]


def print_installation() -> bool:
    """Whether all that training needs is there."""
    sections = {
        "Versions": _versions,
        "Devices": _devices,
        "Megatron": _megatron,
        "Fast paths": _fast_paths,
    }
    failed = [title for title, rows in sections.items() if not _print_section(title, rows)]
    print(f"Problems under: {', '.join(failed)}." if failed else "Ready to train.")
    return not failed


def _print_section(title: str, rows: Callable[[], Rows]) -> bool:
    print(title, flush=True)
    found: list[tuple[str, str]] = []
    works = True
    try:
        found.extend(rows())
    except Exception as error:  # a broken installation is what this command is for
        found.append(("PROBLEM", f"{type(error).__name__}: {error}"))
        works = False
    width = max((len(label) for label, _ in found), default=0)
    print(*(f"  {label:<{width}}  {text}" for label, text in found), "", sep="\n", flush=True)
    return works


def _versions() -> Rows:
    for package, version in (versions := package_versions()).items():
        use = OPTIONAL.get(package)
        yield package, version or (f"not installed (for {use})" if use else "missing")
    if missing := [package for package in REQUIRED if versions[package] is None]:
        raise ModuleNotFoundError(f"install {', '.join(missing)}")


def _devices() -> Rows:
    from launcher.devices.hardware import ACCELERATORS, find_device, look_for
    from launcher.doctor.probes.device import devices_of
    from launcher.engine.rank import BACKENDS

    for kind in ("cpu", *ACCELERATORS):
        if kind != "cpu" and (why := look_for(kind).why_none):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES") if kind == "cuda" else None
            hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible})"
            yield kind, f"none: {why}{hint}"
            continue
        for index, each in enumerate(devices_of(kind)):
            label = kind if kind == "cpu" else f"{kind}:{index}"
            yield label, f"{each['name']}, {bytes_text(each['memory_bytes'])}"
    chosen = find_device("auto").type
    yield "auto", f"train.device=auto takes {chosen}, over {BACKENDS[chosen]}"


def _megatron() -> Rows:
    from launcher.engine.rank import start_rank
    from launcher.schema import Config

    with start_rank(Config()) as rank:
        rank.barrier()
    yield "start-up", f"patched, imported, and made its process groups on {rank.device}"


def _fast_paths() -> Rows:
    from launcher.devices import fast_paths
    from launcher.optim import kernels

    for name, is_active, why, _ in (*kernels.update_outcomes(), *fast_paths.report()):
        yield name, f"{'on ' if is_active else 'off'}  {why}".rstrip()

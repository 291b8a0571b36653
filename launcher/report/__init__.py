"""One self-contained HTML page for a run or a sweep."""

from pathlib import Path
from typing import Any


def write_report(
    folder: Path | str, output: Path | None = None, answers: dict[str, Any] | None = None
) -> Path:
    """Write `folder`/report.html, or `output`, and return its path.

    `answers` has a `step`, `continues_adapter`, and `rows` as `eval --answers` writes them.
    """
    from launcher.report.page import write_page  # Jinja and numpy load only when needed

    return write_page(Path(folder), output or Path(folder) / "report.html", answers)

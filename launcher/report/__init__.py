"""One self-contained HTML page for a run or a sweep."""

from pathlib import Path


def write_report(folder: Path | str, output: Path | None = None) -> Path:
    """Write `folder`/report.html, or `output`, and return its path."""
    from launcher.report.page import write_page  # Jinja and numpy load only when needed

    return write_page(Path(folder), output or Path(folder) / "report.html")

"""Fills the template of a page."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from launcher.checkpoint.run_folder import is_sweep
from launcher.errors import UserError
from launcher.files.atomic import write_atomically
from launcher.report import charts
from launcher.report.comparing.study import Study
from launcher.report.one_run import run_content
from launcher.report.runs import read_run, read_sweep
from launcher.report.several_runs import runs_content

ASSETS = Path(__file__).parent
# What the template shows when it is given nothing else.
EMPTY: dict[str, Any] = {
    **dict.fromkeys(("status", "error", "table", "answers")),
    **dict.fromkeys(("warnings", "findings", "tables", "figures", "layers", "sources"), ()),
    "settings": {},
}


def write_page(folder: Path, output: Path, answers: dict[str, Any] | None = None) -> Path:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder")
    try:
        if is_sweep(folder) and (jobs := read_sweep(folder)):
            content = runs_content(Study(jobs))
        elif (folder / "metrics.jsonl").exists() or (folder / "config.yaml").exists():
            content = run_content(read_run(folder)) | {"answers": answers}
        else:
            raise UserError(f"{folder}: not a run or a sweep: it has no metrics.jsonl and no jobs")
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from error
    return render(folder.resolve().name, content, output)


def render(title: str, content: dict[str, Any], output: Path) -> Path:
    script = (ASSETS / "page.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        title=title,
        frame=charts,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **EMPTY | content,
    )
    try:
        # A file name need not be valid UTF-8.
        write_atomically(output, page.encode(errors="replace").decode())
    except OSError as error:
        raise UserError(f"{output}: can't be written: {error.strerror}") from error
    return output

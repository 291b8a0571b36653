import json
import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.checkpoint.run_folder import write_config, write_record
from launcher.cli.report import main
from launcher.errors import UserError
from launcher.launch.messages import note_in_log
from launcher.report import charts, write_report
from launcher.report.runs import Curve
from launcher.schema import Config

MARKUP = "<b id=x>'\"&{{ 7*7 }}</b>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source = path.read_text(encoding="utf-8")
        self.tags, self.texts, self.rows, self.charts = [], [], [], {}
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table" and dict(attributes).get("id") == "jobs":
            self.rows = []
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
        elif tag == "svg":
            readings = next(a for name, a in self.tags[::-1] if name == "figure")["data-readings"]
            title = dict(attributes)["aria-label"].removesuffix(" by step")
            self.charts[title] = {line["label"]: line for line in json.loads(readings)["lines"]}

    def handle_data(self, text):
        if text.strip():
            self.texts.append(text.strip())
            if self.tags[-1][0] in ("td", "th", "br", "input", "span") and not self.has("section"):
                for row in self.rows[-1:]:
                    row[-1] += text.strip()

    def has(self, tag):
        return any(name == tag for name, _ in self.tags)

    def column(self, heading):
        return [row[self.rows[0].index(heading)] for row in self.rows[1:]]


def make_run(folder, steps=10, summary=None, evaluation=None, **sections):
    folder.mkdir(parents=True, exist_ok=True)
    write_config(folder, Config(**sections))
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            line = {"step": step, "loss": 8 / step, "lr": 0.1, "grad_norm": 1, "tokens_per_s": 9.0}
            print(json.dumps(line | (evaluation or {}) if step % 5 == 0 else line), file=file)
    if summary is not None:
        write_record(folder / "summary.json", {"status": "finished", "step": steps, **summary})
    return folder


def make_sweep(folder, *jobs):
    for number, job in enumerate(jobs):
        make_run(folder / str(number), **job)
    write_record(folder / "sweep.json", {"jobs": [{"number": n} for n in range(len(jobs))]})
    return folder


def test_a_run_shows_its_curves_figures_and_settings(tmp_path, capsys):
    evaluation = {"val_loss": 2.5, "val_loss_ema": 2.25, "val_loss/wiki": 2.75}
    evaluation |= {"expert_load_max": 1.5, "mtp_loss": 3.0}
    make_run(tmp_path, 10, {"val_loss": 2.5, "parameters": 181312}, evaluation, train={"seed": 77})
    assert main([str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"
    page = Page(tmp_path / "report.html")
    assert {"Learning rate", "Gradient norm", "Tokens per second"} < set(page.charts)
    losses = page.charts["Loss"]
    assert losses["training"]["values"] == pytest.approx([8 / n for n in range(1, 11)], rel=1e-4)
    assert losses["validation, EMA"]["steps"] == [5, 10]
    assert losses["validation, EMA"]["values"] == [2.25, 2.25]
    assert page.charts["Validation loss by source"]["wiki"]["values"] == [2.75, 2.75]
    assert page.charts["Experts' load"]["busiest"]["values"] == [1.5, 1.5]
    assert page.charts["Multi-token prediction"]["loss"]["values"] == [3.0, 3.0]
    assert {"finished", "2.5000", "181.3k", "77"} < set(page.texts)


def test_the_page_draws_each_phases_time_and_the_memory(tmp_path):
    measured = {"data_seconds": 0.0, "passes_seconds": 2.0, "update_seconds": 0.5}
    job = {"evaluation": measured | {"peak_memory_bytes": 3 << 29}}
    sweep = make_sweep(tmp_path, job, job)
    charts = Page(write_report(sweep / "0")).charts
    drawn = {label: line["values"][0] for label, line in charts["Seconds in a step"].items()}
    assert drawn == {"data": 0, "passes": 2, "update": 0.5}
    assert charts["Peak memory, GiB"]["peak_memory_bytes"]["values"] == [1.5, 1.5]
    assert Page(write_report(sweep)).charts["Seconds in a step: update"].keys() == {
        "job 0",
        "job 1",
    }


def test_the_page_refers_to_nothing_outside_itself(tmp_path):
    page = Page(write_report(make_run(tmp_path)))
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & set(attributes)]
    assert not re.search(r"https?:|url\(|@import", page.source)


def test_users_text_stays_text_and_credentials_stay_out(tmp_path):
    jobs = [
        {
            "evaluation": {f"val_loss/{MARKUP}": 1.0},
            "model": {"name": name},
            "env": {"HF_TOKEN": f"hunter{len(name)}", "WANDB_API_KEY": "hunter"},
        }
        for name in (MARKUP, "tiny")
    ]
    jobs[0]["model"] |= {"num_layers": 1, "hidden_size": 8, "num_heads": 1}
    sweep = make_sweep(tmp_path / "<b id=x>", *jobs)
    note_in_log(sweep / "0", MARKUP)
    for page in (Page(write_report(sweep)), Page(write_report(sweep / "0"))):
        assert not page.has("b") and MARKUP in page.texts
        assert "hunter" not in page.source
    assert MARKUP in page.charts["Validation loss by source"]


def test_a_sweep_is_ranked_with_its_failed_and_unfinished_jobs_last(tmp_path):
    make_sweep(
        tmp_path,
        {"summary": {"val_loss": 3.0}, "optimizer": {"lr_scale": 1}},
        {"steps": 0, "optimizer": {"lr_scale": 2}},
        {"summary": {"val_loss": 2.0}, "optimizer": {"lr_scale": 3}},
        {"steps": 6, "evaluation": {"val_loss": 1.0}, "optimizer": {"lr_scale": 4}},
    )
    note_in_log(tmp_path / "1", "the loss is not finite\nat step 1")
    page = Page(write_report(tmp_path))
    assert page.column("Job") == ["2", "0", "3", "1"]
    assert page.column("Rank") == ["1", "2", "", ""]
    assert page.column("Status") == ["finished", "finished", "unfinished", "failed"]
    assert [heading for heading in page.rows[0] if "." in heading] == ["optimizer.lr_scale"]
    assert page.column("optimizer.lr_scale") == ["3.0", "1.0", "4.0", "2.0"]
    assert "Job 1: the loss is not finite\nat step 1" in page.texts
    assert list(page.charts["Training loss"]) == ["job 0", "job 2", "job 3"]


def test_a_job_that_was_refused_before_it_had_a_folder_is_listed(tmp_path):
    make_run(tmp_path / "0", summary={"val_loss": 2.0})
    jobs = [{"number": 0, "error": None}, {"number": 1, "error": "optimizer.lr: too low"}]
    write_record(tmp_path / "sweep.json", {"jobs": jobs})
    page = Page(write_report(tmp_path))
    assert page.column("Status") == ["finished", "failed"]
    assert "Job 1: optimizer.lr: too low" in page.texts


def test_a_sweep_without_validation_says_that_it_ranks_on_training_loss(tmp_path):
    jobs = [{"summary": {"loss": loss, "val_loss": None}} for loss in (2.0, 1.0)]
    page = Page(write_report(make_sweep(tmp_path, *jobs)))
    assert page.column("Job") == ["1", "0"]
    assert "ranked by training loss" in page.source


def test_a_damaged_folder_gives_what_can_be_read(tmp_path):
    make_run(tmp_path, steps=2)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(
            b'\0\xff\n[1]\n7\n{"loss": 1}\n{"step": 3, "loss": NaN, "lr": null}\n{"step": 4, "l'
        )
    (tmp_path / "summary.json").write_text('{"status": "fini')
    (tmp_path / "config.yaml").write_text("a: [")
    page = Page(write_report(tmp_path))
    assert page.charts["Loss"]["training"]["values"] == [8, 4]
    assert "unfinished" in page.texts


def test_an_earlier_attempt_does_not_describe_a_run_that_went_on(tmp_path):
    make_run(tmp_path, steps=8, summary={"step": 4, "loss": 123.0})
    note_in_log(tmp_path, "the disk is full")
    with (tmp_path / "train.log").open("a") as file:
        file.write("2030-01-01 10:00:00,123 INFO step 8/10\n")
    texts = Page(write_report(tmp_path)).texts
    assert "unfinished" in texts and "123.00" not in texts and "the disk is full" not in texts


def test_a_long_run_makes_a_small_page(tmp_path):
    page = Page(write_report(make_run(tmp_path, steps=20_000)))
    assert len(page.source) < 150_000
    steps = page.charts["Loss"]["training"]["steps"]
    assert (steps[0], steps[-1]) == (1, 20_000)


def test_a_folder_that_is_no_run_and_an_output_that_cannot_be_written_are_refused(tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        main([str(tmp_path / "absent")])
    with pytest.raises(UserError, match="not a run or a sweep"):
        main([str(tmp_path)])
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="can't be written"):
        main([str(make_run(tmp_path)), "-o", str(tmp_path / "absent/report.html")])


def test_reducing_keeps_a_spike_in_the_range():
    values = np.ones(10_000)
    values[4321] = 50
    trace = charts.reduce(charts.Line("x", 0, Curve(np.arange(1.0, 10_001), values)), 100)
    assert len(trace.steps) == 100 and trace.highs.max() == 50 and trace.means.max() < 2
    assert 4322 <= trace.steps[trace.highs.argmax()] < 4322 + 102


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    values=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1),
    from_zero=st.booleans(),
)
def test_any_curve_is_drawn_inside_the_frame_with_higher_values_higher(values, from_zero):
    curve = Curve(np.arange(1.0, len(values) + 1), np.array(values))
    line = charts.Line("x", 0, curve)
    chart = charts.make_chart("t", [line], len(values), bands=True, from_zero=from_zero)
    for drawing in chart.drawings:
        x, y = np.array([point.split(",") for point in drawing.paths[0].split()], float).T
        assert x.min() >= charts.LEFT and x.max() == charts.RIGHT
        assert y.min() >= charts.TOP and y.max() <= charts.BOTTOM
        assert (np.diff(y[np.argsort(chart.traces[0].means)]) <= 0).all()
        assert drawing.y_ticks and all(math.isfinite(at) for at, _ in drawing.y_ticks)

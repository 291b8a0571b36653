import csv
import json

from launcher import Config
from launcher.sweep.folder import SweepFolder
from launcher.sweep.table import print_jobs, ranked_rows, write_csv


def job(key, value):
    section, name = key.split(".")
    return [f"{key}={value}"], Config(**{section: {name: value}})


def finish(sweep, number, **results):
    record = {"format_version": 1, "status": "finished", "step": 5, **results}
    (sweep.folder_of(number) / "summary.json").write_text(json.dumps(record))


def test_a_job_is_known_by_what_it_learns_and_by_what_the_sweep_varies(tmp_path):
    jobs = [job("train.seed", 1), job("logging.every", 2), job("logging.every", 3)]
    assert SweepFolder(tmp_path).claim(jobs) == [0, 1, 1]
    assert SweepFolder(tmp_path, ("logging.every",)).claim(reversed(jobs)) == [2, 1, 0]


def test_training_loss_ranks_jobs_without_validation_data_and_says_so(tmp_path, capsys):
    sweep = SweepFolder(tmp_path)
    sweep.claim(job("train.seed", seed) for seed in (7, 8, 9))
    finish(sweep, 0, loss=3.0)
    finish(sweep, 2, loss=2.0)
    rows = ranked_rows(sweep)
    assert [(row["rank"], row["train.seed"]) for row in rows] == [(1, 9), (2, 7), (None, 8)]
    print_jobs(rows)
    assert "ranked on their training loss" in capsys.readouterr().out


def test_users_text_is_neither_a_formula_nor_markup(tmp_path, capsys):
    sweep = SweepFolder(tmp_path)
    names = ["=1+1", "@SUM(A1)", "[/bold]x", 'a,"b']
    sweep.claim(job("tokenizer.chat_template", name) for name in names)
    sweep.record_failure(0, "-2+3", 1)
    finish(sweep, 1, loss=-1.5)
    write_csv(sweep, ranked_rows(sweep))
    with (tmp_path / "sweep.csv").open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["job"])
    assert [row["tokenizer.chat_template"] for row in rows] == [
        "'=1+1",
        "'@SUM(A1)",
        "[/bold]x",
        'a,"b',
    ]
    assert (rows[0]["error"], rows[1]["loss"]) == ("'-2+3", "-1.5")
    print_jobs(ranked_rows(sweep))
    assert "[/bold]x" in capsys.readouterr().out

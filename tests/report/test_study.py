"""What a sweep, `compare` and `fit` conclude from runs whose losses are made up."""

import json
import re
import shlex
import statistics

import numpy as np
import pytest
from scipy import stats

from launcher import Config
from launcher.checkpoint.run_folder import write_config, write_record
from launcher.cli import compare, fit
from launcher.errors import UserError
from launcher.options.values import with_keys
from launcher.report import write_report
from launcher.report.comparing.scaling import CONFIDENCE, Law
from launcher.report.comparing.study import BY_BEST, OTHER_DATA, OTHER_LOSSES, OTHER_TOKENS, Study
from launcher.report.comparing.trials import noise_between
from launcher.report.runs import read_runs, read_sweep
from launcher.report.several_runs import runs_content
from launcher.sweep.folder import SweepFolder
from launcher.sweep.table import ranked_rows
from tests.report.test_page import MARKUP, Page


def make_run(folder, keys, loss, every=1, **summary):
    """Ten steps of 100 tokens and 2 s. The validation loss is 1 higher at step 5 than at 10."""
    folder.mkdir(parents=True)
    write_config(folder, Config(**with_keys({}, keys)))
    if loss is None:
        summary = {"status": "failed", "error": "diverged"}
    lines = [
        {"step": step, "tokens": 100, "tokens_per_s": 50.0, "loss": 9.0} for step in range(1, 11)
    ]
    lines[4]["val_loss"], lines[9]["val_loss"] = (loss or 0) + 1, loss
    text = "".join(f"{json.dumps(line)}\n" for line in lines if line["step"] % every == 0)
    (folder / "metrics.jsonl").write_text(text)
    usual = {"status": "finished", "step": 10, "val_loss": loss, "parameters": 1000, "flops": 6e6}
    write_record(folder / "summary.json", usual | summary)
    return folder


def make_sweep(folder, jobs):
    """Each job is its keys, its loss or None if it failed, and perhaps more of its summary."""
    records = []
    for number, (keys, loss, *more) in enumerate(jobs):
        make_run(folder / str(number), keys, loss, **dict(*more))
        records.append({"number": number, "overrides": [f"{k}={v}" for k, v in keys.items()]})
    write_record(folder / "sweep.json", {"jobs": records})
    return Study(read_sweep(folder))


def grid(losses):
    return [
        ({"optimizer.name": name, "optimizer.lr_scale": scale, "train.seed": seed}, loss)
        for (name, scale), by_seed in losses.items()
        for seed, loss in enumerate(by_seed)
    ]


LOSSES = {
    ("adamw", 0.3): [2.5, 2.6, 2.7],
    ("adamw", 1.0): [2.0, 2.1, 2.3],
    # Its one good seed must not win.
    ("adamw", 3.0): [1.0, None, None],
    ("lars", 0.3): [3.0, 3.1, 3.2],
    ("lars", 1.0): [2.6, 2.7, 2.8],
    ("lars", 3.0): [2.2, 2.25, 2.3],
}


def test_each_optimizer_stands_at_its_best_mean_and_an_edge_is_named(tmp_path):
    study = make_sweep(tmp_path, grid(LOSSES))
    means, bests = study.tables
    assert bests.title == "Each at its best optimizer.lr_scale"
    spread = f"±{statistics.stdev(LOSSES['adamw', 1.0]):.4f}"
    assert [row[:5] for row in bests.rows] == [
        ["adamw", "1", "2.1333", spread, "3"],
        ["lars", "3", "2.2500", "±0.0500", "3"],
    ]
    assert bests.rows[0][-2:] == ["1.0k", "6.00e+06"]
    assert len(means.rows) == 6 and means.rows[-1][4] == "1 of 3"
    verdict, edge = study.findings
    assert "by 0.1167, which is within the noise" in verdict
    assert edge.endswith("with: optimizer.name=lars optimizer.lr_scale=9,27")

    welch = stats.ttest_ind(LOSSES["adamw", 1.0], LOSSES["lars", 3.0], equal_var=False)
    low, high = welch.confidence_interval(0.95)
    assert noise_between(*(each[0] for each in study.contests)) == pytest.approx((high - low) / 2)

    page = Page(write_report(tmp_path))
    drawn = page.charts["val_loss against optimizer.lr_scale by optimizer.lr_scale"]
    assert drawn["optimizer.name=lars"]["steps"] == [0.3, 1, 3]
    assert drawn["optimizer.name=adamw"]["values"] == [2.6, 2.1333]
    assert verdict in page.texts and edge in page.texts


@pytest.mark.parametrize(
    ("losses", "said"),
    [([[2.0, 2.01], [3.0, 3.01]], "more than the noise"), ([[2.0], [3.0]], "one seed cannot tell")],
)
def test_a_lead_is_called_only_with_seeds(tmp_path, losses, said):
    jobs = grid({("sgd", 1.0): losses[0], ("lars", 1.0): losses[1]})
    assert said in make_sweep(tmp_path, jobs).findings[0]


@pytest.mark.parametrize(
    ("key", "values", "further"),
    [
        ("optimizer.lr", [1e-3, 3e-3], "0.00033,0.00011"),
        ("optimizer.ema_decay", [0.99, 0.9, 0.8], "0.995,0.9975"),
        ("train.global_batch_size", [2, 4, 8], "1"),
        ("dataset.seq_length", [64, 32, 16], "128,256"),
        ("optimizer.weight_decay", [0, 0.1, 0.2], None),
        ("optimizer.weight_decay", [0.2, 0.1], None),
        ("train.steps", [30, 20, 10], None),
    ],
)
def test_only_a_grid_that_can_be_extended_is(tmp_path, key, values, further):
    base = {"optimizer.name": "fused_ema_adamw"}
    jobs = [(base | {key: value}, 2.0 + place) for place, value in enumerate(values)]
    findings = make_sweep(tmp_path, jobs).findings
    edges = [text for text in findings if "To go further" in text]
    assert (OTHER_TOKENS in findings) == (key in ("train.global_batch_size", "dataset.seq_length"))
    assert [edge.rpartition(" ")[2] for edge in edges] == [f"{key}={further}"] * bool(further)


def test_equal_losses_have_no_edge(tmp_path):
    jobs = [({"train.micro_batch_size": size}, 2.0 + 1e-7 * size) for size in (1, 2, 4)]
    assert "To go further" not in str(make_sweep(tmp_path, jobs).findings)


def test_the_overrides_that_extend_a_grid_can_be_pasted_into_a_shell(tmp_path):
    jobs = [
        ({"tokenizer.chat_template": note, "optimizer.lr": rate}, 2.0 + rate)
        for note in ("a $(b)", "c")
        for rate in (0.1, 0.2)
    ]
    words = shlex.split(make_sweep(tmp_path, jobs).findings[1].partition("with: ")[2])
    assert words == ["tokenizer.chat_template=a $(b)", "optimizer.lr=0.05,0.025"]


def test_a_kind_of_layer_gets_a_verdict_though_it_adds_parameters(tmp_path):
    jobs = [
        ({"model.qk_norm": norm, "train.seed": seed}, 2 + seed - norm / 8, {"parameters": 9 + norm})
        for norm in (True, False)
        for seed in (1, 2)
    ]
    assert "by 0.1250, which is within the noise" in make_sweep(tmp_path, jobs).findings[0]


def test_a_run_of_other_settings_is_no_further_seed_of_a_sweep(tmp_path):
    make_sweep(tmp_path / "seeds", [({"train.seed": seed}, 2 + seed / 8) for seed in (1, 3)])
    make_run(tmp_path / "new", {"optimizer.lr_scale": 3}, 1.0)
    study = Study(read_runs([tmp_path / "seeds", tmp_path / "new"]), is_sweep=False)
    assert [trial.losses for trial in study.trials] == [[1.0], [2.125, 2.375]]


def test_a_halved_sweep_draws_every_rate_at_the_first_rung(tmp_path):
    jobs = [({"optimizer.lr": rate}, loss, {"total_steps": 10}) for rate, loss in ((1, 3), (2, 2))]
    make_sweep(tmp_path, jobs)
    metrics = tmp_path / "0/metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:5]))
    write_record(tmp_path / "0/summary.json", {"status": "stopped", "step": 5, "total_steps": 10})
    write_record(tmp_path / "sweep.json", {"jobs": [{"number": 0, "is_pruned": 1}, {"number": 1}]})
    charts = Page(write_report(tmp_path)).charts
    (line,) = charts["val_loss at the first rung against optimizer.lr by optimizer.lr"].values()
    assert (line["steps"], line["values"]) == ([1, 2], [4, 3])


def test_a_width_is_no_tuned_number_so_each_has_its_own_best_rate(tmp_path):
    jobs = [
        ({"model.hidden_size": width, "optimizer.lr": rate}, loss, {"parameters": width**2})
        for width, losses in ((64, (3.2, 3.0, 3.1)), (128, (2.5, 2.6, 2.7)))
        for rate, loss in zip((1e-3, 2e-3, 4e-3), losses, strict=True)
    ]
    study = make_sweep(tmp_path, jobs)
    assert [row[:2] for row in study.tables[0].rows] == [["128", "0.001"], ["64", "0.002"]]
    (edge,) = study.findings
    assert edge.endswith("model.hidden_size=128 optimizer.lr=0.0005,0.00025")


@pytest.mark.parametrize("every", [1, 5])
def test_compare_gives_what_differs_and_the_cost_of_the_same_loss(tmp_path, capsys, every):
    first = make_run(tmp_path / "a", {"train.seed": 1}, 2.0, every, data_digests={"train": "x"})
    keys = {"train.seed": 2, "tokenizer.chat_template": MARKUP, "env.HF_TOKEN": "hunter2hunter2"}
    second = make_run(tmp_path / "b", keys, 2.5, every, data_digests={"train": "y"})
    for folder, version in ((first, "2.10"), (second, "2.13")):
        start = {"versions": {"torch": version, "python": "3.11"}, "commits": {}}
        write_record(folder / "provenance.json", {"starts": [start]})
    arguments = [str(first), str(second), "-o", str(tmp_path / "page.html")]
    assert compare.main([*arguments, "--json"]) == 0
    found = json.loads(text := capsys.readouterr().out)
    assert found["settings"].keys() == keys.keys() and found["settings"]["train.seed"] == [1, 2]
    assert (found["code"], found["data"]) == ({"torch": ["2.10", "2.13"]}, {"train": ["x", "y"]})
    costs = [(run["tokens_to_target"], run["seconds_to_target"]) for run in found["runs"]]
    assert found["target_loss"] == 2.5 and costs == [(750, 15), (1000, 20)]
    assert "differ in their data" in found["findings"][-1]

    compare.main(arguments)
    page, shown = Page(tmp_path / "page.html"), capsys.readouterr().out
    assert MARKUP in shown and MARKUP in page.texts and not page.has("b")
    assert len(page.charts["Validation loss"]) == 2
    assert "hunter2" not in text + shown + page.source
    with pytest.raises(UserError, match="at least two different runs"):
        compare.main([str(first), f"{first}/"])
    with pytest.raises(UserError, match="not a run or a sweep"):
        compare.main([str(first), str(tmp_path / "absent")])


def chinchilla(sizes):
    return 1.69 + 406.4 / sizes[..., 0] ** 0.34 + 410.7 / sizes[..., 1] ** 0.28


GRID = np.array([(1e7 * 3**row, 2e8 * 3**column) for row in range(5) for column in range(4)])
SMALL_GRID = GRID.reshape(5, 4, 2)[1:4, 1:].reshape(-1, 2)
LADDER = np.array([(1e7 * 2**rung, 2e8 * 2**rung) for rung in range(5)])


def test_fit_recovers_a_known_law_from_noisy_losses():
    noise = 1 + 0.001 * np.random.default_rng(0).standard_normal(len(GRID))
    law = Law.fit(GRID, chinchilla(GRID) * noise)
    named = law.typical()
    assert [named[key] for key in ("E", "alpha", "beta")] == pytest.approx(
        [1.69, 0.34, 0.28], rel=0.05
    )
    wanted = np.array([7e9, 1.4e11])
    by_hand = named["E"] + named["A"] / 7e9 ** named["alpha"] + named["B"] / 1.4e11 ** named["beta"]
    assert [law.predict(*wanted).loss, by_hand] == pytest.approx([chinchilla(wanted)] * 2, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [LADDER, SMALL_GRID], ids=["ladder", "grid"])
def test_the_interval_covers_a_larger_run_as_often_as_it_claims(sizes):
    random, covered, wanted = np.random.default_rng(1), [], sizes.max(0) * 2
    for _ in range(40):
        noise = random.uniform(0.003, 0.02)
        losses = chinchilla(sizes) * (1 + noise * random.standard_normal(len(sizes)))
        _, low, high = Law.fit(sizes, losses).predict(*wanted)
        runs = chinchilla(wanted) * (1 + noise * random.standard_normal(500))
        covered.append(np.mean((low <= runs) & (runs <= high)))
    assert np.mean(covered) == pytest.approx(CONFIDENCE, abs=0.07)


def ladder(sizes, losses):
    return [
        (
            {"model.hidden_size": 16 * (place + 1), "optimizer.lr_scale": scale},
            loss + worse,
            {"parameters": parameters, "trained_tokens": tokens},
        )
        for place, ((parameters, tokens), loss) in enumerate(
            zip(sizes.tolist(), losses, strict=True)
        )
        for scale, worse in ((1, 0.0), (2, 0.3))
    ]


@pytest.mark.parametrize("sizes", [LADDER, SMALL_GRID], ids=["ladder", "grid"])
def test_fit_takes_each_sizes_best_run_and_draws_the_law(tmp_path, capsys, sizes):
    make_sweep(tmp_path, ladder(sizes, chinchilla(sizes).tolist()))
    assert fit.main([str(tmp_path), "--predict", "3.2e8", "6.4e9", "--json"]) == 0
    found, truth = json.loads(capsys.readouterr().out), chinchilla(np.array([3.2e8, 6.4e9]))
    assert found["low"] < truth < found["high"] < found["low"] + 0.1
    assert found["predicted_loss"] == pytest.approx(truth, abs=0.01)
    (chart,) = Page(tmp_path / "fit.html").charts.values()
    assert "runs" in chart and len(found["points"]) == len(sizes)


@pytest.mark.parametrize(
    ("count", "losses", "said"),
    [
        (3, [3.0, 2.5, 2.2], "at least 4 sizes, and there are 3"),
        (4, [2.0, 2.3, 2.6, 2.9], "does not fall"),
        (4, [3.0, 2.5, 2.2, 2.0], "holds only along their line, as at 1.0B parameters and 20.0B"),
    ],
)
def test_fit_refuses_what_the_runs_cannot_say(tmp_path, count, losses, said):
    make_sweep(tmp_path, ladder(LADDER[:count], losses))
    with pytest.raises(UserError, match=said):
        fit.main([str(tmp_path), "--predict", "1e9", "1e12"])


def test_fit_refuses_runs_of_one_budget():
    sizes = np.array([(1e7 * 2**rung, 2e10 / 2**rung) for rung in range(5)])
    with pytest.raises(UserError, match="trade parameters for tokens"):
        Law.fit(sizes, chinchilla(sizes))


def distilled(weight, **keys):
    section = {"finetune.distill.teacher": "acme/large", "finetune.distill.weight": weight}
    return {"finetune.name": "distill", **section, **keys}


def test_other_distillations_are_compared_by_their_cross_entropy(tmp_path, capsys):
    """A higher weight lowers the loss of any student, as the KL is the smaller term."""
    jobs = [
        (distilled(1.0), 0.5, {"val_cross_entropy": 4.0}),
        (distilled(0.5), 1.5, {"val_cross_entropy": 2.0}),
        ({"finetune.name": "sft"}, 3.0),
    ]
    study = make_sweep(tmp_path, jobs)
    assert [trial.mean for trial in study.trials] == [2, 3, 4]
    assert "cross-entropy alone" in study.findings[-1]
    assert compare.main([str(tmp_path), "--json", "-o", str(tmp_path / "page.html")]) == 0
    assert [run["val_loss"] for run in json.loads(capsys.readouterr().out)["runs"]] == [4, 2, 3]
    records = [
        {"number": int(run.name), "overrides": run.overrides, "config": run.config}
        for run in study.runs
    ]
    write_record(tmp_path / "sweep.json", {"jobs": records})
    rows = ranked_rows(SweepFolder(tmp_path))
    assert [(row["job"], row["val_loss"]) for row in rows] == [(1, 2), (2, 3), (0, 4)]


def test_the_same_distillation_is_compared_by_its_own_loss(tmp_path):
    jobs = [
        (distilled(1.0, **{"optimizer.lr": rate}), loss, {"val_cross_entropy": 5 - loss})
        for rate, loss in ((0.1, 2.0), (0.2, 1.0))
    ]
    assert [trial.mean for trial in make_sweep(tmp_path, jobs).trials] == [1, 2]


def test_a_job_that_keeps_its_best_checkpoint_ranks_by_that(tmp_path):
    jobs = [
        ({"optimizer.lr": 0.1}, 2.0, {"best_val_loss": 2.0, "best_step": 10}),
        ({"optimizer.lr": 0.2}, 3.0, {"best_val_loss": 1.0, "best_step": 2}),
    ]
    study = make_sweep(tmp_path, jobs)
    assert study.findings[0].startswith("optimizer.lr=0.2 is best, with val_loss 1.0000")
    assert BY_BEST in study.findings
    assert [row["job"] for row in runs_content(study)["table"]["rows"]] == [1, 0]
    records = [
        {"number": int(run.name), "overrides": run.overrides, "config": run.config}
        for run in study.runs
    ]
    write_record(tmp_path / "sweep.json", {"jobs": records})
    first = ranked_rows(SweepFolder(tmp_path))[0]
    assert (first["job"], first["val_loss"], first["best_val_loss"]) == (1, 3, 1)


def test_the_best_checkpoints_of_other_distillations_compare_by_cross_entropy_too(tmp_path):
    jobs = [
        (distilled(1.0), 0.5, {"best_val_loss": 0.4, "best_val_cross_entropy": 4.0}),
        ({"finetune.name": "sft"}, 3.0, {"best_val_loss": 2.0}),
    ]
    assert [trial.mean for trial in make_sweep(tmp_path, jobs).trials] == [2, 4]


def test_no_beta_is_called_the_best_by_its_loss(tmp_path):
    """A higher one lowers the loss of the same weights."""
    results = {
        (0.1, 1): (0.6, 0.7),
        (0.1, 2): (0.5, 0.9),
        (0.5, 1): (0.2, 0.6),
        (0.5, 2): (0.3, 0.5),
    }
    jobs = [
        (
            {"finetune.name": "dpo", "finetune.preference.beta": beta, "optimizer.lr_scale": scale},
            loss,
            {"val_reward_accuracy": accuracy},
        )
        for (beta, scale), (loss, accuracy) in results.items()
    ]
    study = make_sweep(tmp_path, jobs)
    (bests,) = study.tables
    assert bests.title == "Each at its best optimizer.lr_scale"
    assert [row[:4] for row in bests.rows] == [
        ["0.5", "1", "0.2000", "0.6000"],
        ["0.1", "2", "0.5000", "0.9000"],
    ]
    assert OTHER_LOSSES in study.findings and study.target is None
    assert not any(" is best" in text for text in study.findings)


@pytest.mark.parametrize(
    ("keys", "cautions"),
    [
        ({"finetune.name": "lora"}, []),
        ({"finetune.name": "dpo"}, [OTHER_LOSSES]),
        ({"train.loss": "math:sqrt"}, [OTHER_LOSSES]),
        ({"dataset.max_rows": 10}, [OTHER_DATA]),
        ({"dataset.split": [1, 1, 0]}, [OTHER_DATA]),
    ],
)
def test_losses_of_another_kind_or_of_other_rows_get_a_caution(tmp_path, keys, cautions):
    usual = {"finetune.name": "sft", "dataset.name": "files", "dataset.path": "a.jsonl"}
    folders = [make_run(tmp_path / "a", usual, 2.0), make_run(tmp_path / "b", usual | keys, 1.0)]
    findings = Study(read_runs(folders), is_sweep=False).findings
    assert [text for text in findings if " is best" not in text] == cautions


def test_a_run_whose_config_was_cut_short_is_still_compared(tmp_path):
    keys = {"finetune.name": "dpo", "dataset.name": "files", "dataset.path": "a.jsonl"}
    folders = [make_run(tmp_path / "a", keys, 2.0), make_run(tmp_path / "b", keys, 1.0)]
    text = (path := folders[1] / "config.yaml").read_text()
    # After a colon, a section or a value reads as null.
    for colon in re.finditer(r"^(\w+|  name):", text, re.MULTILINE):
        path.write_text(text[: colon.end()])
        rows = runs_content(Study(read_runs(folders), is_sweep=False))["table"]["rows"]
        assert [row["val_loss"] for row in rows] == [1.0, 2.0]

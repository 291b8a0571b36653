"""`eval --tasks` and `train.tasks` against lm-eval on the export."""

import json
import os
import string
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from launcher.__main__ import main
from launcher.cli.scoring.output import check_output
from launcher.errors import ConfigError, UserError
from launcher.launch.preflight import prepare_inputs
from tests.report.test_page import Page
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.support.tasks import NAMES, in_lm_eval, task_keys, write_task, write_tasks
from tests.weights.huggingface.models import save_model
from tests.weights.huggingface.runs import export, pretrained_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("lm_eval") is None, reason="needs lm-eval"),
]

EMA = "optimizer.name=fused_ema_adamw"
SHARDED = "parallel.nproc=2 parallel.distributed_optimizer=true parallel.overlap_grad_reduce=true"
# The base model's family, and how it is trained.
LAYOUTS = {
    "tensor": ("qwen3", "parallel.tensor=2 parallel.sequence=true finetune.name=lora"),
    "pipeline": ("qwen3", "parallel.pipeline=2 finetune.name=dpo"),
    "context": ("qwen3", "parallel.context=2 dataset.neat_pack=true"),
    "expert": ("qwen3_moe", "parallel.expert=2"),
}
MORE_LAYOUTS = {
    "text, pipeline": ("qwen3", "parallel.pipeline=2 finetune.name=none"),
    "text, context": ("qwen3", "parallel.context=2 finetune.name=none"),
    "all_to_all": ("qwen3", "parallel.context=2 parallel.context_algorithm=all_to_all"),
    "interleaved": ("qwen3", "parallel.pipeline=2 parallel.virtual_pipeline=2"),
    "four ranks": ("qwen3_moe", "parallel.nproc=4 parallel.tensor=2 parallel.expert=2"),
    "learned positions": ("gpt2", "parallel.tensor=2"),
    "delta net": ("qwen3_next", "parallel.nproc=2"),
    "transformers": ("qwen3", "parallel.nproc=2 model.implementation=transformers"),
    "distillation": (
        "qwen3",
        "parallel.tensor=2 finetune.name=distill finetune.distill.teacher=BASE",
    ),
    "compiled": ("qwen3", "train.compile=true"),
}
if os.environ.get("WHOLE_MATRIX"):
    LAYOUTS |= MORE_LAYOUTS


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture
def evaluate(capsys, tasks):
    def evaluate(source, *flags, names=NAMES):
        capsys.readouterr()
        words = [source, "--tasks", ",".join(names), "--include-path", tasks, "--json", *flags]
        assert main(["eval", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)

    return evaluate


def assert_has(figures, expected, form="{}"):
    """`form` makes a metric's name into its key."""
    found = {
        name: figures[form.format(name.split("/")[0]) + name[name.index("/") :]]
        for name in expected
    }
    assert found == pytest.approx(expected, abs=1e-4) and expected


def test_eval_and_training_on_two_ranks_equal_lm_eval_on_the_export(
    train, evaluate, tmp_path, tasks
):
    keys = [*task_keys(tasks), "train.tasks_num_fewshot=1", "train.tasks_limit=20", EMA]
    keys += [*SHARDED.split(), "parallel.overlap_param_gather=true", "train.steps=30"]
    train(small_config(run := tmp_path / "run", *keys))
    for weights, form in (("raw", "val_{}"), ("ema", "val_{}_ema")):
        exported = export(run, tmp_path / weights, "--weights", weights)
        expected = in_lm_eval(exported, tasks, num_fewshot=1, limit=20)
        assert_has(evaluate(run, "--weights", weights, "--num-fewshot", 1, "--limit", 20), expected)
        assert_has(metrics(run)[-1], expected, form)
        assert expected["greedy/letters"] > 0 or weights == "ema"
    assert {"sums", "letters, EMA"} <= set(Page(run / "report.html").charts["acc by task"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_equals_lm_eval_before_and_after(train, evaluate, tmp_path, tasks, layout):
    variant, how = LAYOUTS[layout]
    save_model(
        base := tmp_path / "base",
        variant,
        **{"num_hidden_layers": 4} if layout == "interleaved" else {},
    )
    keys = [*task_keys(tasks), "train.tasks_chat_template=true", "train.eval_batches=1"]
    ended = train(
        pretrained_config(
            run := tmp_path / "run",
            base,
            *keys,
            "optimizer.lr=0.01",
            *how.replace("BASE", str(base)).split(),
        )
    )
    before, after = (
        in_lm_eval(model, tasks, apply_chat_template=True)
        for model in (base, export(run, tmp_path / "out"))
    )
    assert abs(before["likelihood/letters"] - after["likelihood/letters"]) > 0.01
    assert_has(ended, before, "initial_val_{}")
    assert_has(ended, after, "val_{}")
    if "lora" in how:
        result = evaluate(run, "--chat", "--compare", "--output", tmp_path / "rows.jsonl")
        assert_has(result, after)
        assert_has(result, before, "base_{}")
        assert len((tmp_path / "rows.jsonl").read_text().splitlines()) == 2 * (13 + 26)
        check_output(tmp_path / "rows.jsonl")  # The same command may run again.


def test_they_leave_training_as_it_is_and_choose_the_best_also_after_a_resume(
    train, tmp_path, tasks
):
    plain = ["model.dropout=0.1", "model.moe.num_experts=4", "model.moe.balancing_bias=true"]
    plain += ["train.steps=8", "train.eval_every=2", "logging.every=4", "dataset.split=[1,0,0]"]
    metric = "val_likelihood/letters"
    keys = [
        *plain,
        *task_keys(tasks),
        f"checkpoint.best_metric={metric}",
        "checkpoint.keep_best=true",
    ]
    train(small_config(tmp_path / "plain", *plain))
    train(
        small_config(
            run := tmp_path / "run", *keys, "checkpoint.best_mode=min", "train.stop_after_steps=5"
        )
    )
    ended = train(small_config(run, *keys, "checkpoint.best_mode=min"))
    torch.testing.assert_close(
        saved_tensors(run), saved_tensors(tmp_path / "plain"), rtol=0, atol=0
    )
    assert losses(run)[-1] == losses(tmp_path / "plain")[-1]
    curve = {line["step"]: line[metric] for line in metrics(run)}
    assert list(curve) == [2, 4, 6, 8]
    assert ended["best_step"] == min(curve, key=curve.get) == 2
    assert (run / "checkpoints/best").resolve().name == "step_2"

    stopped = train(
        small_config(tmp_path / "early", *keys, "checkpoint.best_mode=min", "train.early_stop=2")
    )
    assert (stopped["step"], stopped[metric]) == (6, curve[6])


def test_a_resume_compares_no_figure_with_one_of_other_questions(train, tmp_path):
    tasks, run = write_tasks(tmp_path / "tasks"), tmp_path / "run"
    # Nothing is learned, so an evaluation ties with the last unless its task has changed.
    keys = [*task_keys(tasks), "optimizer.lr=1e-12", "train.eval_every=1", "train.early_stop=9"]
    keys += ["checkpoint.best_metric=val_acc/sums"]

    def best_after(step, *more):
        return train(small_config(run, *keys, f"train.stop_after_steps={step}", *more))["best_step"]

    def relabel(name, label):
        rows = map(json.loads, (path := tasks / f"{name}.jsonl").read_text().splitlines())
        path.write_text("".join(json.dumps(row | {"label": label}) + "\n" for row in rows))

    assert best_after(1) == 1
    relabel("letters", 0)
    assert best_after(2) == 1
    relabel("sums", 0)  # The prompts stay as they are.
    assert best_after(3) == 3
    assert (run / "checkpoints/former_best_step_1").is_dir()
    with pytest.raises(UserError, match="gives no val_acc/sums"):
        best_after(4, "train.tasks=[letters]")


def test_a_task_that_is_marked_unsafe_runs_only_once_it_is_trusted(evaluate, tmp_path, tasks):
    save_model(base := tmp_path / "base", "qwen3")
    write_task(tasks, "marked", [{"q": "A", "c": ["b", "c"], "label": 0}], unsafe_code=True)
    assert main(["eval", str(base), "--tasks", "marked", "--include-path", str(tasks)]) == 2
    assert "acc/marked" in evaluate(base, "--trust-remote-code", names=["marked"])


def test_a_task_that_generates_runs_in_eval_alone(evaluate, tmp_path, tasks):
    save_model(base := tmp_path / "base", "qwen3")
    settings = {"output_type": "generate_until", "doc_to_choice": None, "doc_to_target": "a"}
    settings |= {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}}
    rows = [{"q": text, "a": string.printable} for text in ("One", "And two", "Three", "4")]
    write_task(tasks, "writing", rows, metric_list=[{"metric": "chrf"}], **settings)
    assert_has(evaluate(base, names=["writing"]), expected := in_lm_eval(base, tasks, ["writing"]))
    assert expected["chrf/writing"] > 0
    config = small_config(tmp_path / "run", *task_keys(tasks), "train.tasks=[writing]")
    with pytest.raises(UserError, match="Run writing with eval --tasks"):
        prepare_inputs(config)


@pytest.mark.parametrize(
    ("changes", "keys", "problem"),
    [
        ({}, ["train.tasks=[my_tsak]"], "lm-eval has no task my_tsak. Did you mean my_task"),
        ({"doc_to_text": "{{nothing}}"}, [], "lm-eval cannot load the tasks: UndefinedError"),
        ({"metric_list": [{"metric": "someone/metric"}]}, [], "would be downloaded as code"),
        ({"unsafe_code": True}, [], "runs code that the model writes"),
        ({}, ["checkpoint.best_metric=val_acc/mytask"], "Did you mean val_acc/my_task"),
        ({}, [EMA, "checkpoint.best_metric=val_acc_ema/old"], "tasks give no val_acc_ema/old"),
    ],
)
def test_a_fault_shows_before_a_rank_starts(tmp_path, monkeypatch, changes, keys, problem):
    from lm_eval.tasks import TaskManager

    # Listing lm-eval's own thousands of tasks would take most of this file's time.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    write_task(tmp_path, "my_task", [{"q": "A", "c": ["b", "c"], "label": 0}], **changes)
    config = small_config(tmp_path / "run", *task_keys(tmp_path), "train.tasks=[my_task]", *keys)
    with pytest.raises(UserError, match=problem):
        prepare_inputs(config)
    assert "evaluate" not in sys.modules


@pytest.mark.parametrize(
    "keys", [["train.tasks_num_fewshot=0"], ["train.tasks=[sums]", "train.eval_batches=0"]]
)
def test_keys_without_an_effect_are_refused(tmp_path, keys):
    with pytest.raises(ConfigError, match=r"train\.tasks"):
        small_config(tmp_path, *keys)

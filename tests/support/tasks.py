"""Tasks of lm-eval from local files, and what lm-eval itself makes of them."""

import json
import random

import yaml

NAMES = ["sums", "letters"]
# `likelihood` moves with every weight, where an accuracy may hide a wrong log-probability.
SCORING = """
def process_results(doc, results):
    values, are_greedy = zip(*results)
    best = max(range(len(values)), key=values.__getitem__)
    weighed = sum((1 + at) * value for at, value in enumerate(values)) / len(values) ** 2
    return {"acc": best == doc["label"], "likelihood": weighed, "greedy": sum(are_greedy)}
"""


def write_tasks(folder):
    """`sums` has choices of several tokens, and `letters` of one."""
    folder.mkdir(exist_ok=True)
    rng, sums, letters = random.Random(0), [], []
    for _ in range(13):
        a, b, label = rng.randrange(99), rng.randrange(9), rng.randrange(3)
        choices = [str(a + b + 50 * (at - label)) for at in range(3)]
        sums.append({"q": "So, " * rng.randrange(9) + f"{a}+{b}=", "c": choices, "label": label})
        letters.append(
            {"q": rng.choice(["th", "Th", "an", "the", "a"]), "c": [*"et n"], "label": label}
        )
    (folder / "scoring.py").write_text(SCORING)
    write_task(folder, "sums", sums, metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}])
    own = [
        {"metric": name, "aggregation": "mean", "higher_is_better": True}
        for name in ("acc", "likelihood", "greedy")
    ]
    function = "process_results: !function scoring.process_results\n"
    write_task(folder, "letters", letters + sums, function, metric_list=own, target_delimiter="")
    return folder


def write_task(folder, name, rows, more="", **changes):
    (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "fewshot_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "c",
        "doc_to_target": "label",
    }
    task = {key: value for key, value in (task | changes).items() if value is not None}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task) + more)


def task_keys(folder):
    return [f"train.tasks=[{','.join(NAMES)}]", f"train.tasks_include_path={folder}"]


def in_lm_eval(model, folder, names=NAMES, **options):
    """Through its own entry point, which loads the Hugging Face folder `model`."""
    from unittest.mock import patch

    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    # These only describe the machine and the model, slowly and by asking the hub.
    with patch.object(evaluator, "add_env_info"), patch.object(HFLM, "get_model_info", dict):
        results = evaluator.simple_evaluate(
            model="hf",
            model_args={"pretrained": str(model), "dtype": "float32"},
            device="cpu",
            tasks=list(names),
            task_manager=TaskManager(include_path=folder, include_defaults=False),
            bootstrap_iters=0,
            **options,
        )
    return {
        f"{key.removesuffix(',none')}/{task}": value
        for task, figures in results["results"].items()
        for key, value in figures.items()
        if key.endswith(",none") and "stderr" not in key
    }

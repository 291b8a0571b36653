"""Loads and runs tasks of lm-eval, for `eval --tasks` and `train.tasks`."""

import math
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from launcher.errors import UserError, did_you_mean, first_line
from launcher.out_of_memory import exhausted_memory


@dataclass(frozen=True)
class TaskChoice:
    # The flag or key that names the tasks, for messages.
    key: str
    names: Sequence[str]
    include_path: str | Path | None
    num_fewshot: int | None
    limit: int | None
    uses_chat_template: bool
    trusts_remote_code: bool = False


class Tasks:
    """Loaded with their data. They give the figures of lm-eval's command, with its seeds."""

    def __init__(self, choice: TaskChoice) -> None:
        self.choice, key = choice, choice.key
        if find_spec("lm_eval") is None:
            raise UserError(
                f"{key}: it needs pip install 'lm-eval[hf]', which is the extra `eval`."
            )
        from lm_eval.defaults import DEFAULT_OTHER_SEED

        manager = _manager_of(choice)
        with self._calling_lm_eval("load"):
            self._loaded = manager.load(list(dict.fromkeys(choice.names)))
        self.by_name: dict[str, Any] = self._loaded["tasks"]
        for name, task in self.by_name.items():
            if getattr(task, "UNSAFE_CODE", False) and not choice.trusts_remote_code:
                raise self._needs_trust(f"{name} runs code that the model writes")
            # As in lm-eval, a task that says 0 is never given examples.
            own = task.get_config("num_fewshot")
            count = own if own == 0 or choice.num_fewshot is None else choice.num_fewshot
            task.set_config(key="num_fewshot", value=count or 0)
        self._fewshot_seed = DEFAULT_OTHER_SEED

    def run(self, model: Any, is_full: bool = False) -> dict[str, Any]:
        """lm-eval's results for one of its `LM`s. `is_full` adds standard errors and each row."""
        from lm_eval.evaluator import evaluate

        choice = self.choice
        if choice.uses_chat_template and not model.tokenizer.chat_template:
            raise UserError(f"{choice.key}: the tokenizer has no chat template to apply.")
        for task in self.by_name.values():
            task.set_fewshot_seed(self._fewshot_seed)
        with self._calling_lm_eval("run"):
            results: Any = evaluate(
                lm=model,
                task_dict=self._loaded,
                limit=choice.limit,
                log_samples=is_full,
                apply_chat_template=choice.uses_chat_template,
                fewshot_as_multiturn=choice.uses_chat_template,
                confirm_run_unsafe_code=choice.trusts_remote_code,
                **({} if is_full else {"bootstrap_iters": 0}),
            )
        return dict(results)

    @contextmanager
    def _calling_lm_eval(self, verb: str) -> Iterator[None]:
        wanted: list[str] = []
        try:
            with _seeded(), _without_hub_metrics(wanted, self.choice.trusts_remote_code):
                yield
        except Exception as error:  # a task is a program, and can fail in any way
            if isinstance(error, UserError) or exhausted_memory(error):
                raise
            if not wanted:
                problem = f"{type(error).__name__}: {first_line(error)}"
                raise UserError(
                    f"{self.choice.key}: lm-eval cannot {verb} the tasks: {problem}"
                ) from error
        if wanted:
            raise self._needs_trust(f"the metric {wanted[0]} would be downloaded as code")

    def _needs_trust(self, reason: str) -> UserError:
        return UserError(
            f"{self.choice.key}: {reason}. Only eval --tasks with --trust-remote-code allows that."
        )


def figures_of(results: dict[str, Any]) -> dict[str, float]:
    """The finite ones, as METRIC/TASK, or METRIC/TASK/FILTER where the task has filters."""
    figures = {}
    for task, of_task in results["results"].items():
        for key, value in of_task.items():
            metric, comma, filter_name = key.partition(",")
            if comma and isinstance(value, Real) and math.isfinite(value):
                parts = [metric, task, *[filter_name] * (filter_name != "none")]
                figures["/".join(parts)] = float(value)
    return figures


def template_variables(enable_thinking: bool | None) -> dict[str, Any]:
    """What a run's dataset.enable_thinking tells the chat template."""
    return {} if enable_thinking is None else {"enable_thinking": enable_thinking}


def _manager_of(choice: TaskChoice) -> Any:
    from lm_eval.tasks import TaskManager

    folder, names = choice.include_path, set(choice.names)
    if folder is not None:
        if not Path(folder).is_dir():
            raise UserError(f"{choice.key}: the include path {folder} is not a folder.")
        # Listing lm-eval's own tasks takes seconds.
        own = TaskManager(include_path=folder, include_defaults=False)
        if names <= set(own.all_subtasks):
            return own
    manager = TaskManager(include_path=folder)
    if unknown := sorted(names - set(manager.all_tasks)):
        hint = did_you_mean(unknown[0], manager.all_tasks)
        hint = hint or " One of your own needs a valid YAML file in the include path."
        raise UserError(f"{choice.key}: lm-eval has no task {unknown[0]}.{hint}")
    return manager


@contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle their choices with the global generators, which a run may use too."""
    import numpy as np
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    of_python, of_numpy = random.getstate(), np.random.get_state()
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def _without_hub_metrics(wanted: list[str], are_allowed: bool) -> Iterator[None]:
    """lm-eval hands a metric that it lacks to `evaluate.load`, which runs a script from the hub.

    It swallows that call's errors, so the names are also appended to `wanted`.
    """

    def load(path: str, *_: Any, **__: Any) -> None:
        wanted.append(path)
        raise PermissionError("remote code is not allowed")

    real, stand_in = sys.modules.get("evaluate"), SimpleNamespace(load=load, __spec__=None)
    if are_allowed:
        yield
        return
    sys.modules["evaluate"] = stand_in  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["evaluate"]
        if real is not None:
            sys.modules["evaluate"] = real

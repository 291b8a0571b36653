"""What `train.tasks` ask of the model, and their figures from its answers. It needs no rank."""

import io
import json
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr
from functools import cache
from typing import Any, NamedTuple

from launcher.data.storage.cache import digest
from launcher.errors import UserError, did_you_mean, first_few
from launcher.schema import Config
from launcher.train.start.inputs import tokenizer_at_hand
from launcher.train.tasks.harness import TaskChoice, Tasks, figures_of, template_variables

KEY = "train.tasks"
# lm-eval's kinds of task that need no generation.
OUTPUT_TYPES = ("multiple_choice", "loglikelihood")


class Continuation(NamedTuple):
    """A request for the log-probability of the last `scored` of these tokens."""

    tokens: tuple[int, ...]
    scored: int


# That log-probability, and whether greedy generation would give those tokens.
Response = tuple[float, bool]


class TaskRequests:
    """Making it runs the tasks once without a model, which shows whatever is wrong with them."""

    def __init__(self, config: Config) -> None:
        train = config.train
        choice = TaskChoice(
            key=KEY,
            names=train.tasks,
            include_path=train.tasks_include_path,
            num_fewshot=train.tasks_num_fewshot,
            limit=train.tasks_limit,
            uses_chat_template=train.tasks_chat_template,
        )
        # lm-eval's bars cannot be turned off.
        with redirect_stderr(io.StringIO()):
            self._tasks = Tasks(choice)
        tasks = self._tasks.by_name
        if others := [name for name in tasks if tasks[name].OUTPUT_TYPE not in OUTPUT_TYPES]:
            raise UserError(
                f"{KEY}: only multiple-choice and loglikelihood tasks run during training. "
                f"Run {first_few(others)} with eval --tasks."
            )
        self._model = _model_class()(config)
        self.names = list(self._figures())
        self.requests: list[Continuation] = list(self._model.responses)
        highest = max(max(each.tokens) for each in self.requests)
        if highest >= config.description.vocab_size:
            raise UserError(f"{KEY}: a prompt has the token id {highest}, which the model lacks.")
        self._model.takes_new_requests = False
        own = {name: _digest_of(task) for name, task in tasks.items()}
        # A group's figures may come from any of the tasks.
        self.digests = {name.split("/")[1]: digest(own) for name in self.names} | own

    def figures(self, responses: Sequence[Response]) -> dict[str, float]:
        """From one response to each of `requests`."""
        self._model.responses = dict(zip(self.requests, responses, strict=True))
        return self._figures()

    def _figures(self) -> dict[str, float]:
        with redirect_stderr(io.StringIO()):
            return figures_of(self._tasks.run(self._model))


def _digest_of(task: Any) -> str:
    """Of the prompts that it last made, their rows and their right answers."""
    asked = [(each.args, each.doc, task.doc_to_target(each.doc)) for each in task.instances]
    # The text of another object may hold its address.
    return digest(json.dumps(asked, default=lambda _: None))


def check_tasks(config: Config) -> None:
    """Before a rank starts. It also puts the tasks' data into the cache of `datasets`."""
    if not config.train.tasks:
        return
    forms = ["", *["_ema"] * config.optimizer.has_ema]
    names = [name.split("/", 1) for name in TaskRequests(config).names]
    known = [f"val_{metric}{form}/{task}" for metric, task in names for form in forms]
    best = config.checkpoint.best_metric
    # Any other name may be a figure of the validation data, or a callback's.
    metric, _, task = best.removeprefix("val_").partition("/")
    is_a_tasks = task and any(metric.removesuffix("_ema") == own or task == of for own, of in names)
    if is_a_tasks and best not in known and not config.train.callbacks:
        hint = did_you_mean(best, known) or f" They give {first_few(known)}."
        raise UserError(f"checkpoint.best_metric: the tasks give no {best}.{hint}")


@cache
def _model_class() -> Any:
    """Made late, because lm-eval is an extra."""
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    from launcher.data.tokenizing.tokenizer import load_tokenizer

    class StoredResponses(HFLM):
        """Tokenises as lm-eval does for an export, and looks each request's response up."""

        def __init__(self, config: Config) -> None:
            TemplateLM.__init__(self)
            with tempfile.TemporaryDirectory() as folder:
                load_tokenizer(tokenizer_at_hand(config), config.dataset.cache_dir).save(folder)
                self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
            self.add_bos_token = self.custom_prefix_token_id = self.enable_thinking = None
            self.chat_template_args = template_variables(config.dataset.enable_thinking)
            self.positions = config.model.max_positions or config.dataset.seq_length
            self.responses: dict[Continuation, Response] = {}
            self.takes_new_requests = True

        def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[Response]:
            return [self._response(context, choice) for _, context, choice in requests]

        def _response(self, context: list[int], choice: list[int]) -> Response:
            if not (context and 0 < len(choice) <= self.positions):
                raise UserError(
                    f"{KEY}: a prompt has {len(context):,} tokens and its choice {len(choice):,}. "
                    "Each needs at least one token, and the choice must fit in "
                    f"{self.positions:,} positions."
                )
            # As in lm-eval, a long prompt loses its start.
            request = Continuation(tuple(context + choice)[-self.positions - 1 :], len(choice))
            if self.takes_new_requests:
                self.responses[request] = (-1.0, False)
            elif request not in self.responses:
                raise UserError(f"{KEY}: a task's prompts differ from one evaluation to the next.")
            return self.responses[request]

    return StoredResponses

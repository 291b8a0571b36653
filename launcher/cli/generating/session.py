"""Answers a list of prompts or holds a chat, and shows the answers."""

import argparse
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

import torch
import transformers

from launcher.cli.generating.answering import Answerer
from launcher.cli.generating.prompts import Prompt, read_prompts
from launcher.cli.generating.sources import ModelSource
from launcher.cli.preview import VISIBLE_CONTROLS
from launcher.data.chat.turns import Turn
from launcher.devices.hardware import find_device
from launcher.devices.precision import compute_dtype
from launcher.errors import TrainingError, UserError, first_line
from launcher.out_of_memory import exhausted_memory

# By their keys in the JSON.
TITLES = {"answer": "tuned", "base_answer": "base"}
NEW_CHAT = "/new"

log = logging.getLogger(__name__)


def generate(options: argparse.Namespace, source: ModelSource, base: ModelSource | None) -> None:
    sources = {"answer": source} | ({} if base is None else {"base_answer": base})
    with reporting_memory(
        "The whole model must fit, and twice under --compare. Try --dtype bf16, or another "
        "--device."
    ):
        session = _Session(options, sources)
        prompts = [Prompt.asking(text, "--prompt") for text in options.prompt]
        for path in options.file:
            prompts += read_prompts(path, session.answerers["answer"].template, options.reading)
        if prompts:
            session.answer_all(prompts)
        else:
            session.chat()


@contextmanager
def reporting_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if (memory := exhausted_memory(error)) is None:
            raise
        raise TrainingError(f"ran out of {memory} memory ({first_line(error)}). {advice}") from None


def placement(options: argparse.Namespace) -> tuple[torch.dtype, torch.device]:
    """What --dtype and --device mean on this machine."""
    try:
        device = find_device(options.device)
    except UserError as error:
        raise UserError(
            str(error).replace("train.device=", "--device ").replace("train.", "--")
        ) from None
    return compute_dtype(options.dtype, device), device


class _Session:
    def __init__(self, options: argparse.Namespace, sources: dict[str, ModelSource]) -> None:
        self.options, self.has_cut = options, False
        self.answerers = {key: Answerer(each, options.system) for key, each in sources.items()}
        self.settings = {
            "max_new_tokens": options.max_new_tokens,
            "do_sample": False,
            "num_beams": 1,
        }
        if options.temperature:
            self.settings |= {"do_sample": True, "temperature": options.temperature}
            self.settings |= {} if options.top_p is None else {"top_p": options.top_p}

    def answer_all(self, prompts: list[Prompt]) -> None:
        # All of them, before the first answer takes any time.
        encoded = [{key: each.encode(p) for key, each in self.answerers.items()} for p in prompts]
        self._load()
        for prompt, ids in zip(prompts, encoded, strict=True):
            if len(prompts) > 1:
                self._show(f"> {prompt.text}\n")
            self._answer(prompt.text, ids)
            self._show("\n" * (len(prompts) > 1))

    def chat(self) -> None:
        """Each model is shown its own earlier answers."""
        self._load()
        histories: dict[str, tuple[Turn, ...]] = dict.fromkeys(self.answerers, ())
        for text in _typed_lines():
            if text.strip() == NEW_CHAT:
                histories = dict.fromkeys(self.answerers, ())
                continue
            asked = {key: Prompt.asking(text, "the chat", histories[key]) for key in histories}
            ids = {key: self.answerers[key].encode(prompt) for key, prompt in asked.items()}
            try:
                answers = self._answer(text, ids)
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                self._show("\n")
                continue  # as if the question had not been asked
            for key, answer in answers.items():
                histories[key] = (*asked[key].conversation.turns, Turn("assistant", answer, ""))

    def _load(self) -> None:
        options = self.options
        dtype, device = placement(options)
        for answerer in self.answerers.values():
            answerer.load(dtype, device)
        if options.seed is None:
            torch.seed()
        else:
            torch.manual_seed(options.seed)

    def _answer(self, text: str, ids: dict[str, list[int]]) -> dict[str, str]:
        answers = {}
        for key, answerer in self.answerers.items():
            if len(self.answerers) > 1:
                self._show(f"[{TITLES[key]}] ")
            show = None if self.options.json else self._show
            answers[key], has_ended = answerer.answer(ids[key], self.settings, show)
            self._show("\n")
            if not (has_ended or self.has_cut) and answerer.source.is_chat:
                self.has_cut = True
                log.warning("An answer did not end within --max-new-tokens, and is cut off.")
        if self.options.json:
            print(json.dumps({"prompt": text, **answers}), flush=True)
        return answers

    def _show(self, text: str) -> None:
        if not self.options.json:
            print(text.translate(VISIBLE_CONTROLS), end="", flush=True)


def _typed_lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import_module("readline")  # gives `input` editing and a history
        print(
            f"{NEW_CHAT} starts afresh, Ctrl-C drops an answer, and Ctrl-D ends.", file=sys.stderr
        )
    while True:
        try:
            line = input("> " if is_terminal and sys.stdout.isatty() else "")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise UserError(f"the chat: the input is not valid {error.encoding}.") from None
        if line.strip():
            yield line.removesuffix("\r")


def quieten_transformers() -> None:
    """Its bars and notices would land in the middle of the answers."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

"""Calls the callbacks on rank 0, while the other ranks serve the tensors that they read."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

from pydantic import JsonValue, TypeAdapter, ValidationError
from torch import Tensor

from launcher.engine.rank import Rank
from launcher.errors import TrainingError, UserError, first_line, shorten
from launcher.train.callbacks.base import Callback, TensorKind, Training
from launcher.train.callbacks.loading import callback_class, defined_hooks
from launcher.train.callbacks.trackers import chosen_trackers

STATE = TypeAdapter(dict[str, JsonValue])

log = logging.getLogger(__name__)


class CallbackError(TrainingError):
    """A callback has failed, which ends the run on all ranks at one step."""


@contextmanager
def _blaming(reference: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        details = "".join(traceback.format_exception(error)).rstrip()
        raise CallbackError(f"train.callbacks: {reference} failed:\n{details}") from error


class Callbacks:
    """All ranks call its methods together. Only a hook that a user defines costs a collective."""

    def __init__(
        self, training: Training, rank: Rank, whole: Callable[[TensorKind, str], Tensor]
    ) -> None:
        self.training, self._rank, self._whole = training, rank, whole
        self._users: dict[str, Callback] = {}
        self._trackers: list[Callback] = []
        self._users_hooks: set[str] = set()
        self._asked: set[str] = set()
        self._opened = ExitStack()
        self._thread = get_ident()

    def start(self, states: Mapping[str, dict[str, Any]], is_unattended: bool) -> None:
        """`states` are the checkpoint's."""
        is_first = self._rank.index == 0
        self._rank.together(lambda: self._open(states, is_unattended) if is_first else None)
        hooks = {hook for callback in self._users.values() for hook in defined_hooks(callback)}
        self._users_hooks = set(self._rank.broadcast_json(sorted(hooks)))
        self._call_users("on_start")
        # A state that cannot be saved should not show only at the first checkpoint.
        self.states()

    def _open(self, states: Mapping[str, dict[str, Any]], is_unattended: bool) -> None:
        for reference in self.training.config.train.callbacks:
            kind = callback_class(reference)
            with _blaming(reference):
                self._users[reference] = callback = kind()
                self._opened.callback(callback.close)
                if reference in states:
                    callback.load_state_dict(states[reference])
        for tracker in chosen_trackers(self.training.config.logging):
            try:
                tracker.on_start(self.training)
            except UserError as error:
                # Nobody is there to start the run again, and metrics.jsonl has every line.
                if not is_unattended:
                    raise
                log.warning(
                    "%s\nThe restarted run goes on without this tracker.", first_line(error)
                )
                continue
            self._opened.callback(tracker.close)
            self._trackers.append(tracker)

    def begin_step(self, step: int) -> None:
        self.training.step, self.training._line, self.training._logged = step, {}, {}

    def call(self, hook: str, *arguments: Any, line: Mapping[str, Any] | None = None) -> None:
        """`line` is what is known of the step so far."""
        if line is not None:
            self.training._line = line
        self._call_users(hook, *arguments)
        for tracker in self._trackers:
            getattr(tracker, hook)(self.training, *arguments)

    def figures(self, line: Mapping[str, Any]) -> dict[str, float]:
        """What the callbacks have logged in this step."""
        if taken := sorted(self.training._logged.keys() & line.keys()):
            raise UserError(f"train.callbacks: {taken[0]} is already a metric. Log another name.")
        return self.training._logged

    def take_requests(self) -> set[str]:
        """Which of "save" and "stop" were asked for since the last call."""
        asked, self._asked = self._asked, set()
        return asked

    def states(self) -> dict[str, Any]:
        """For a checkpoint. Only rank 0, which writes the manifest, has any."""
        for tracker in self._trackers:
            tracker.state_dict()
        if not self.training.config.train.callbacks:
            return {}
        return self._rank.together(lambda: {name: self._state(name) for name in self._users})

    def _state(self, reference: str) -> dict[str, Any]:
        with _blaming(reference):
            state = self._users[reference].state_dict()
        try:
            # It copies too: a background save must not see what later steps add.
            return STATE.validate_python(state, strict=True)
        except ValidationError as error:
            raise UserError(
                f"train.callbacks: {reference}.state_dict must give a dict of JSON's types, with "
                f"text as keys, and it has {shorten(error.errors()[0]['input'])}."
            ) from None

    def close(self) -> None:
        self._opened.close()

    def _call_users(self, hook: str, *arguments: Any) -> None:
        if hook not in self._users_hooks:
            return
        if self._rank.index == 0:
            ending = self._rank.broadcast_json(self._run_hooks(hook, arguments))
        else:
            while "read" in (ending := self._rank.broadcast_json(None)):
                self._whole(*ending["read"])
        if "error" in ending:
            raise CallbackError(ending["error"])
        self._asked |= set(ending["asked"])
        self.training._logged = ending["logged"]

    def _run_hooks(self, hook: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
        training = self.training
        training._hook, training._read = hook, self._read
        try:
            for reference, callback in self._users.items():
                with _blaming(reference):
                    getattr(callback, hook)(training, *arguments)
        except CallbackError as error:
            return {"error": str(error)}
        finally:
            training._hook, training._read = "", None
        asked, training._asked = training._asked, set()
        return {"asked": sorted(asked), "logged": training._logged}

    def _read(self, kind: TensorKind, name: str) -> Tensor:
        if get_ident() != self._thread:
            raise ValueError("only the thread that runs the hook can read a tensor")
        self._rank.broadcast_json({"read": [kind, name]})
        return self._whole(kind, name).cpu()

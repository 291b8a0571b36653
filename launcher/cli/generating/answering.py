"""From a prompt to its tokens, and through transformers' `generate` to an answer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import TextStreamer

from launcher.cli.generating.prompts import Prompt
from launcher.cli.generating.sources import ModelSource
from launcher.data.chat.messages import render_prompt
from launcher.data.chat.template import ChatTemplate
from launcher.data.chat.turns import Turn
from launcher.data.readers.records import BadRow, check_unicode
from launcher.errors import UserError
from launcher.weights.huggingface.settings import chat_template_of


class Answerer:
    """One model. `system` is for the prompts that have no system text."""

    def __init__(self, source: ModelSource, system: str | None) -> None:
        self.source, self.tokenizer, self.system = source, source.tokenizer, system
        self.template: ChatTemplate | None = None
        if source.is_chat and not source.tokenizer.chat_template:
            raise UserError(
                f"{source.name} has no chat template. Add --plain to continue plain text"
            )
        if source.is_chat:
            self.template = chat_template_of(source.tokenizer)
        elif system is not None:
            raise UserError("--system: this model continues plain text. Add --chat to ask it")

    def load(self, dtype: torch.dtype, device: torch.device) -> None:
        self.model = self.source.load(dtype, device)

    def encode(self, prompt: Prompt) -> list[int]:
        """As training wrote it. This needs no `load`."""
        try:
            text = check_unicode(self._text(prompt))
        except BadRow as problem:
            raise UserError(f"{prompt.where}: {problem}.") from None
        ids = self.tokenizer.encode(text, add_special_tokens=self.template is None)
        if not ids and self.tokenizer.eos_token_id is not None:
            ids = [self.tokenizer.eos_token_id]  # a document follows the end of another
        model = self.source.model
        if not ids or max(ids) >= (model.vocab_size or 0):
            fault = f"the token id {max(ids)}, which the model lacks" if ids else "no token"
            raise UserError(f"{prompt.where}: has {fault}.")
        if model.position_embedding == "learned" and len(ids) >= (model.max_positions or 0):
            raise UserError(
                f"{prompt.where}: has {len(ids):,} tokens, and the model only "
                f"{model.max_positions:,} positions."
            )
        return list(ids)

    def _text(self, prompt: Prompt) -> str:
        if self.template is None:
            return prompt.text
        conversation = prompt.conversation
        if self.system is not None and conversation.turns[0].role != "system":
            turns = [Turn("system", self.system, "--system"), *conversation.turns]
            conversation = replace(conversation, turns=turns)
        return render_prompt(conversation, self.template, self.source.rendering)

    @property
    def stop_ids(self) -> set[int]:
        listed = self.model.generation_config.eos_token_id
        return set(listed if isinstance(listed, list) else [listed])

    def room_after(self, length: int, wanted: int) -> int:
        """How many of the wanted tokens can follow a prompt of this length."""
        shape = self.source.model
        if shape.position_embedding != "learned":
            return wanted
        return min(wanted, (shape.max_positions or 0) - length)

    def answer(
        self, ids: list[int], settings: dict[str, Any], show: Callable[[str], None] | None
    ) -> tuple[str, bool]:
        """The text, which `show` also gets piece by piece, and whether the model ended it.

        `settings` are for transformers, over the model's own.
        """
        tokenizer, stops = self.tokenizer, self.stop_ids
        room = self.room_after(len(ids), settings["max_new_tokens"])
        prompt = torch.tensor([ids], device=self.model.device)
        output = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            streamer=show and _Streamer(tokenizer, stops, show),
            **settings | {"max_new_tokens": room},
        )
        tokens = output[0, len(ids) :].tolist()
        has_ended = tokens[-1] in stops
        text = tokenizer.decode(tokens[:-1] if has_ended else tokens, skip_special_tokens=True)
        return text, has_ended


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, stops: set[int], show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.stops, self.show = stops, show

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or int(value) not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text)

"""Renders preference pairs. Pair i is stored as the samples 2i and 2i + 1."""

from dataclasses import replace

from launcher.data.chat.pairs import OtherPromptsError, Pair, answer_fields, read_pair
from launcher.data.chat.rendering import Rendered
from launcher.data.readers.fields import Fields
from launcher.data.readers.records import BadRow, Record
from launcher.data.tokenizing.samples import Conversations, RenderedRow
from launcher.errors import UserError, shorten


class Pairs(Conversations):
    """One pass from a source's rows to samples, two for each."""

    def _render(self, record: Record) -> list[RenderedRow]:
        fields = None if isinstance(record.value, str) else Fields(record, self.reading.columns)
        if fields is None or (names := answer_fields(fields)) is None:
            if self.saw_own_kind:
                raise BadRow("has no chosen and rejected answers, but the rows before it do")
            raise UserError(f"{record.where}: {self._why_no_pair(record)}.")
        self.saw_own_kind = True
        try:
            pair = read_pair(fields, names, self.template)
        except OtherPromptsError:
            self.tally.add("other_prompts", record.where)
            return []
        sides = self._after_one_prompt(pair)
        sides[0].events.update(pair.events)
        if pair.chosen.turns[-1].is_empty or pair.rejected.turns[-1].is_empty:
            sides[0].events.add("empty_answer")
        return self._counted(fields, pair.rejected.unused, sides, [])

    def _after_one_prompt(self, pair: Pair) -> list[Rendered]:
        """Where one answer has a thought, both follow the prompt that has thinking on."""
        conversations = pair.chosen, pair.rejected
        for variables in ({}, {"enable_thinking": True}):
            sides = [
                self.renderer.render(replace(each, variables=variables | each.variables))
                for each in conversations
            ]
            if sides[0].prompt == sides[1].prompt or not self.reading.columns.is_read_as_now:
                return sides
        raise BadRow("the chat template gives its two answers different prompts")

    def _why_no_pair(self, record: Record) -> str:
        request = self.reading.request
        needs = f"finetune={request.finetune.name} needs a chosen and a rejected answer"
        if not isinstance(record.value, dict):
            return f"this is plain text, but {needs}. Use {request.override_for('text')}"
        return (
            f"the row has the fields {shorten([*record.value])}, but {needs}. Name your columns "
            "with dataset.columns.chosen=NAME dataset.columns.rejected=NAME. To train on single "
            f"answers, use {request.override_for('conversations')}"
        )

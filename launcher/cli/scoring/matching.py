"""What exact match compares: an answer without its thought, normalised."""

import unicodedata
from collections.abc import Iterable

from launcher.cli.generating.answering import Answerer


def normalised(text: str, ignores_case: bool) -> str:
    text = " ".join(text.split())
    return unicodedata.normalize("NFC", text.casefold() if ignores_case else text)


class FinalText:
    """Takes any thought and special tokens out of an answer, the model's or the file's.

    A special token that is in an `expected` answer stays, as it may be all that tells two classes
    apart, unless it only starts or ends a text.
    """

    def __init__(self, answerer: Answerer, expected: Iterable[str]) -> None:
        self.tokenizer = tokenizer = answerer.tokenizer
        # What the answer proper comes after.
        self.marks: list[str] = []
        if template := answerer.template:
            self.marks += [template.think_tags.end] * template.has_think_block
            # gpt-oss itself writes the name of the channel that holds its answer.
            if template.token.match(template.lead):
                self.marks.append(template.lead.strip())
        wanted = "\n".join(map(self._after_thought, expected))
        bounds = {tokenizer.bos_token_id, tokenizer.eos_token_id, *answerer.stop_ids}
        self.removed = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special and (number in bounds or token.content not in wanted)
        }

    def __call__(self, text: str) -> str:
        text = self._after_thought(text)
        for token in self.removed.values():
            text = text.replace(token, "")
        return text

    def shown(self, tokens: Iterable[int]) -> str:
        """An answer with its thought, and with the special tokens that count."""
        return str(self.tokenizer.decode([each for each in tokens if each not in self.removed]))

    def _after_thought(self, text: str) -> str:
        for mark in self.marks:
            text = text.rpartition(mark)[2]
        return text

"""What exact match compares: an answer without its thought, normalised."""

import unicodedata

from launcher.cli.generating.answering import Answerer


def normalised(text: str, ignores_case: bool) -> str:
    text = " ".join(text.split())
    return unicodedata.normalize("NFC", text.casefold() if ignores_case else text)


class FinalText:
    """Takes any thought and all special tokens out of an answer, the model's or the file's."""

    def __init__(self, answerer: Answerer) -> None:
        added = answerer.tokenizer.added_tokens_decoder.values()
        self.special = [token.content for token in added if token.special]
        # What the answer proper comes after.
        self.marks: list[str] = []
        if template := answerer.template:
            self.marks += [template.think_tags.end] * template.has_think_block
            # gpt-oss itself writes the name of the channel that holds its answer.
            if template.token.match(template.lead):
                self.marks.append(template.lead.strip())

    def __call__(self, text: str) -> str:
        for mark in self.marks:
            text = text.rpartition(mark)[2]
        for token in self.special:
            text = text.replace(token, "")
        return text

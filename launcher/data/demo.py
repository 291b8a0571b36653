"""Data that needs no download: the text of Python's help topics, and small made-up exercises."""

from launcher.data.readers.records import Record


def records(conversations: bool) -> list[Record]:
    from pydoc_data.topics import topics

    # Some topics are there under two names.
    texts = dict.fromkeys(topics[name].strip() for name in sorted(topics))
    return [Record(f"demo, row {number}", {"text": text}) for number, text in enumerate(texts, 1)]

"""Folders whose every file holds its own name, so that a part's text shows where it came from."""

import re
import shlex

from launcher.cli.compose import compose_config
from launcher.data.batches.loader import open_corpus
from launcher.data.request import DataRequest

CARD = """---
license: mit
configs:
- config_name: en
  data_files:
  - split: train
    path: en/a*
  - split: test
    path: [en/b.jsonl]
- config_name: 2024
  data_dir: de
---
# Prose
"""
CARD_FILES = ["en/a1.jsonl", "en/a2.jsonl", "en/b.jsonl", "de/train.jsonl", "de/dev.jsonl"]
CARD_PARTS = {"train": ["en/a1.jsonl", "en/a2.jsonl"], "test": ["en/b.jsonl"]}


def folder_of(bench, names, folder="set"):
    for name in names:
        bench.write([{"text": name}], f"{folder}/{name}")
    return str(bench.folder / folder)


def overrides_for(bench, path):
    return ["dataset=files", f"dataset.path={path}", f"dataset.cache_dir={bench.cache}"]


def parts_of(bench, path, *overrides, build=True):
    config = compose_config([*overrides_for(bench, path), *overrides])
    return parts_in(DataRequest.from_config(config), build)


def parts_in(request, build=True):
    corpus = open_corpus(request, build)
    parts = {}
    for source in corpus.sources:
        texts = [corpus.tokenizer.decode(ids[:-1]) for ids in source.tokens]
        parts.setdefault(source.part, []).extend(texts)
    return parts


def advice_in(message):
    """The last override that a message suggests."""
    return shlex.split(re.findall(r"'?dataset\.[\w.]+=\S+", str(message))[-1])[0]

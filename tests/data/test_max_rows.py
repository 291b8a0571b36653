"""`dataset.max_rows` gives the tokens of a file that ends there."""

import json

import pytest

from launcher.data.request import DataRequest
from launcher.data.sources import open_sources
from launcher.data.tokenizing.tokenizer import load_tokenizer
from launcher.errors import UserError
from tests.support.configs import small_config

ROWS = {
    "none": lambda n: {"text": f"Document {n}."},
    "sft": lambda n: {"instruction": f"Twice {n}?", "output": str(2 * n)},
    "dpo": lambda n: {"prompt": f"Twice {n}?", "chosen": str(2 * n), "rejected": "No."},
}


@pytest.mark.parametrize("finetune", ROWS)
def test_each_source_ends_at_the_limit_and_has_its_own_cache(tmp_path, finetune):
    def tokens(counts, *overrides):
        paths = [tmp_path / f"{at}-{count}.jsonl" for at, count in enumerate(counts)]
        for path, count in zip(paths, counts, strict=True):
            path.write_text("".join(json.dumps(ROWS[finetune](n)) + "\n" for n in range(count)))
        given = (f"dataset.path=[{','.join(map(str, paths))}]", f"dataset.cache_dir={tmp_path}/c")
        given += ("dataset.name=files", f"finetune.name={finetune}", "dataset.seq_length=128")
        config = small_config(None, *given, *overrides)
        tokenizer = load_tokenizer(config.tokenizer, config.dataset.cache_dir)
        sources = open_sources(DataRequest.from_config(config), tokenizer)
        return [source.tokens.values.tolist() for source in sources]

    whole = tokens([9, 3, 7])
    assert tokens([9, 3, 7], "dataset.max_rows=5") == tokens([5, 3, 5]) != whole


def test_only_files_have_a_limit():
    with pytest.raises(UserError, match=r"dataset\.max_rows"):
        small_config(None, "dataset.max_rows=5")

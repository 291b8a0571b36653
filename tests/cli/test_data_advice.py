"""What a message about the data advises is added to the command, which then reads the data."""

import re
import shlex
from pathlib import Path

import pytest

from launcher.cli.prepare import main as prepare
from launcher.cli.preview import main as preview
from launcher.data import readers
from launcher.data.tokenizing import documents
from launcher.errors import UserError
from tests.data.support import alpaca, json_lines

CHAT, TEXT = alpaca("Hi.", "Hello."), {"text": "Hello. " * 20}
FILES = {
    "chats.jsonl": json_lines([CHAT] * 9),
    "texts.jsonl": json_lines([TEXT] * 9),
    "mostly_chats.jsonl": json_lines([CHAT] * 9 + [TEXT]),
    "mostly_texts.jsonl": json_lines([TEXT] * 9 + [CHAT]),
    "more, chats.jsonl": json_lines([CHAT] * 9),
    "asked.csv": "question,answer\n" + "Hi.,Hello.\n" * 9,
    "latin.txt": "Hello. Caf\xe9.\n" * 9,
    "book/wrapped.txt": "Hello.\nA line.\nAnother.\n\n" * 20,
    "book/texts.jsonl": json_lines([TEXT] * 9),
    "odd/train.jsonl": json_lines([TEXT] * 9),
    "odd/test.jsonl": json_lines([CHAT] * 9),
}
LORA_ON_TEXT = "finetune=lora finetune.lora.rank=4 finetune.is_instruction_dataset=false"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, content in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content, "cp1252")


@pytest.fixture
def follow(capsys):
    def follow(typed):
        """The overrides that end the refusal."""
        with pytest.raises(UserError) as error:
            preview(typed.split())
        advice = re.split(r"\b(?:[Uu]se|Add|Try|Set|as in) ", str(error.value))[-1]
        overrides = re.findall(r"[a-z_.]+=\w+", advice)
        capsys.readouterr()
        assert preview([*typed.split(), *overrides]) == 0
        assert "Hello." in capsys.readouterr().out
        return overrides

    return follow


@pytest.mark.parametrize(
    "typed",
    [
        "dataset=files dataset.path=chats.jsonl",
        f"dataset=files dataset.path=chats.jsonl {LORA_ON_TEXT}",
        "dataset=files dataset.path=texts.jsonl finetune=sft",
        "dataset=files dataset.path=[texts.jsonl,book] finetune=sft",
        "dataset=files dataset.path=texts.jsonl finetune=lora finetune.lora.rank=4",
        "dataset=files dataset.path=texts.jsonl finetune.is_instruction_dataset=true",
        "dataset=indexed dataset.path=texts.jsonl",
        "dataset=files dataset.path=texts_text_document",
        "dataset=files dataset.path=texts_text_document.idx",
        "dataset=files dataset.path=texts_text_document.bin",
        "dataset=indexed dataset.path=texts finetune=sft",
        "dataset=indexed dataset.path=texts finetune=lora finetune.lora.rank=4",
        "dataset=indexed dataset.path=chats",
        f"dataset=indexed dataset.path=chats {LORA_ON_TEXT}",
    ],
)
@pytest.mark.slow_after(4)
def test_the_advice_on_data_of_another_kind_reads_it(follow, typed):
    assert prepare(["texts", "dataset=files", "dataset.path=texts.jsonl"]) == 0
    assert prepare(["chats", "dataset=files", "dataset.path=chats.jsonl", "finetune=sft"]) == 0
    follow(typed)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("typed", "kinds"),
    [
        ("dataset.path=[texts.jsonl,chats.jsonl]", ["text", "conversations"]),
        ("dataset.path=[chats.jsonl,book] dataset.weights=[1,2]", ["text", "conversations"]),
        ("dataset.path=[book,chats.jsonl] finetune=sft", ["conversations", "text"]),
        (
            """'dataset.path=["more, chats.jsonl",texts.jsonl,chats.jsonl]' finetune=lora""",
            ["conversations", "text"],
        ),
        ("dataset.path=texts.jsonl dataset.val_path=chats.jsonl", ["text"]),
        ("dataset.path=chats.jsonl dataset.val_path=texts.jsonl", ["conversations"]),
        ("dataset=indexed dataset.path=[chats,texts]", ["text", "conversations"]),
        ("dataset=indexed dataset.path=[chats,texts] finetune=sft", ["conversations", "text"]),
    ],
)
def test_a_blend_of_text_and_conversations_is_read_in_each_advised_way(capsys, typed, kinds):
    if "indexed" in typed:
        assert prepare(["texts", "dataset=files", "dataset.path=texts.jsonl"]) == 0
        assert prepare(["chats", "dataset=files", "dataset.path=chats.jsonl", "finetune=sft"]) == 0
    typed = shlex.split(typed if "indexed" in typed else f"dataset=files {typed}")
    with pytest.raises(UserError, match="cannot mix") as error:
        preview(typed)
    ways = dict(re.findall(r"For the (\w+) alone, add (.*)", str(error.value)))
    assert list(ways) == kinds
    for kind, overrides in ways.items():
        capsys.readouterr()
        assert preview([*typed, *shlex.split(overrides)]) == 0
        assert ("<|assistant|>" in capsys.readouterr().out) == (kind == "conversations")


def test_prepare_advises_on_such_a_blend_too():
    typed = ["out", "dataset=files", "dataset.path=[chats.jsonl,texts.jsonl]"]
    with pytest.raises(UserError, match="cannot mix") as error:
        prepare(typed)
    _, *ways = str(error.value).splitlines()
    assert [prepare([*typed, *shlex.split(way.partition(" add ")[2])]) for way in ways] == [0, 0]


def test_a_test_split_of_the_other_kind_is_left_out_as_advised():
    typed = ["dataset=files", "dataset.path=odd"]
    with pytest.raises(UserError) as error:
        preview(typed)
    (override,) = re.findall(r"[a-z_.]+=[\w\[\]]+", str(error.value))
    assert preview([*typed, override]) == 0


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("mostly_texts.jsonl", "dataset.on_bad_row"),
        ("mostly_chats.jsonl finetune=sft", "dataset.on_bad_row"),
        ("asked.csv finetune=sft", "dataset.columns.instruction"),
        ("latin.txt", "dataset.encoding"),
    ],
)
def test_the_advice_on_a_row_reads_the_file(follow, typed, key):
    assert follow(f"dataset=files dataset.path={typed}")[0].startswith(key)


def test_rows_are_not_split_into_documents(follow):
    assert follow("dataset=files dataset.path=texts.jsonl dataset.document=file")


@pytest.mark.parametrize("document", ["paragraph", "file"])
def test_a_document_beyond_the_limit_is_read_by_its_lines(follow, monkeypatch, document):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", len("Another."))
    assert follow(f"dataset=files dataset.path=book dataset.document={document}")


@pytest.mark.parametrize(
    "paths",
    [
        "dataset.path=book/wrapped.txt",
        "dataset.path=book",
        "dataset.path=[texts.jsonl,book/wrapped.txt]",
        "dataset.path=book/wrapped.txt dataset.val_path=texts.jsonl",
    ],
)
@pytest.mark.slow_after(1)
def test_wrapped_prose_is_joined_as_advised_even_beside_rows(monkeypatch, caplog, paths):
    monkeypatch.setattr(documents, "MANY_LINES", 10)
    typed = ["dataset=files", *paths.split()]
    assert preview(typed) == 0
    overrides = re.findall(r"dataset\.document=\w+", caplog.text)
    assert len(overrides) == 2
    for override in overrides:
        caplog.clear()
        assert preview([*typed, override]) == 0
        assert not caplog.text
        # Without any plain text the key would have no effect, whatever the cache holds by now.
        with pytest.raises(UserError, match="only plain text is split"):
            preview(["dataset=files", "dataset.path=texts.jsonl", override])

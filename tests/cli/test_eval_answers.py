"""`eval --answers` against transformers' own generate, one prompt at a time."""

import html
import json
import os
import random
import re
import shutil
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from launcher.__main__ import main
from launcher.cli.scoring.matching import FinalText, normalised
from launcher.cli.scoring.questions import read_questions
from launcher.options.dataset import DatasetOptions
from launcher.weights.huggingface.settings import chat_template_of
from tests.data.support import alpaca, assistant, json_lines, real_template, user
from tests.weights.huggingface.models import VARIANTS, load_model, save_model
from tests.weights.huggingface.runs import export, pretrained_config

NEW_TOKENS = 6
FAMILIES = ["qwen3", "gpt2", "gemma3_text", "qwen3_5_moe_text"]


def some_questions(count, longest=40):
    rng = random.Random(0)
    return [
        "".join(rng.choices("abcde 123", k=rng.randint(1, longest))) + "?" for _ in range(count)
    ]


def one_by_one(folder, questions):
    tokenizer, model, answers = AutoTokenizer.from_pretrained(folder), load_model(folder), []
    stops = tokenizer.convert_tokens_to_ids(["<end>", "<stop>"])
    for question in questions:
        ids = tokenizer.apply_chat_template(
            [user(question)], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**ids, max_new_tokens=NEW_TOKENS, eos_token_id=stops)
        new = output[0, ids["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(new, skip_special_tokens=True))
    return answers


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("base"), "qwen3")
    return folder


@pytest.fixture
def score(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def score(source, rows, *flags):
        Path("rows.jsonl").write_text(json_lines(rows))
        capsys.readouterr()
        words = ["--answers", "rows.jsonl", "--max-new-tokens", NEW_TOKENS, "--json", *flags]
        assert main(["eval", str(source), *map(str, words)]) == 0
        result = json.loads(capsys.readouterr().out)
        return result, list(map(json.loads, Path(result["output"]).read_text().splitlines()))

    return score


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("variant", VARIANTS if os.environ.get("WHOLE_MATRIX") else FAMILIES)
def test_a_batch_answers_as_transformers_does_one_by_one(score, tmp_path, variant):
    save_model(folder := tmp_path / "model", variant)
    # It would fall on a padding token too.
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    questions = some_questions(7)
    expected = one_by_one(folder, questions)
    rows = [
        alpaca(q, f" {a}\n" if at < 3 else f"{a}x")
        for at, (q, a) in enumerate(zip(questions, expected, strict=True))
    ]
    result, written = score(folder, rows, "--batch-size", 4)
    assert [row["answer"] for row in written] == expected
    assert [row["exact_match"] for row in written] == [True] * 3 + [False] * 4
    assert (result["rows"], result["exact_match"]) == (7, 3 / 7)
    assert "base_exact_match" not in result


def test_case_counts_unless_it_is_ignored(score, base):
    questions = some_questions(7)
    answers = zip(questions, one_by_one(base, questions), strict=True)
    rows = [alpaca(q, a.swapcase()) for q, a in answers if a.isascii() and a != a.swapcase()]
    assert score(base, rows)[0]["exact_match"] == 0
    assert score(base, rows, "--ignore-case")[0]["exact_match"] == 1


@pytest.mark.slow
def test_only_results_that_are_named_are_replaced(score, base):
    rows = [alpaca(question, "a") for question in some_questions(3)]
    first, written = score(base, rows)
    second, _ = score(base, rows, "--limit", 1)
    assert second["output"] == first["output"].replace(".jsonl", "-2.jsonl")
    assert Path(first["output"]).read_text().count("\n") == len(written) == 3
    assert len(score(base, rows, "--limit", 2, "--output", first["output"])[1]) == 2

    Path("train.jsonl").write_text(json_lines(rows))
    assert main(["eval", str(base), "--answers", "rows.jsonl", "--output", "train.jsonl"]) == 2
    assert Path("train.jsonl").read_text() == json_lines(rows)


@pytest.mark.slow
def test_a_prompt_near_the_last_position_does_not_shorten_the_others(score, tmp_path):
    save_model(folder := tmp_path / "model", "gpt2", n_positions=32)
    short = ["a?", "bcd?"]
    _, written = score(folder, [alpaca(question) for question in ("x" * 22, *short)])
    assert len(written[0]["answer"]) <= 2
    assert [row["answer"] for row in written[1:]] == one_by_one(folder, short)
    assert len(written[1]["answer"]) > 2


@pytest.mark.slow
@pytest.mark.parametrize(("finetune", "weights"), [("sft", "ema"), ("lora", "raw")])
def test_a_run_is_scored_beside_its_base(train, score, tmp_path, base, finetune, weights):
    questions = some_questions(8, longest=12)
    rows = [{"q": question, "a": "yes"} for question in questions]
    (data := tmp_path / "train.jsonl").write_text(json_lines(rows))
    keys = [f"finetune.name={finetune}", "optimizer.name=fused_ema_adamw", "optimizer.lr=0.03"]
    keys += ["dataset.name=files", f"dataset.path={data}", "dataset.split=[1,0,0]"]
    keys += ["dataset.columns.prompt=q", "dataset.columns.completion=a", "train.steps=25"]
    train(pretrained_config(run := tmp_path / "run", base, *keys))
    result, written = score(run, rows, "--weights", weights)
    exported = export(run, tmp_path / "out", "--weights", weights)
    for prefix, folder in (("", exported), ("base_", base)):
        answers = one_by_one(folder, questions)
        assert [row[f"{prefix}answer"] for row in written] == answers
        assert result[f"{prefix}exact_match"] == answers.count("yes") / 8
    if finetune == "sft":
        assert result["exact_match"] > result["base_exact_match"]
    assert result["output"] == "rows-run-step_25" + "-ema" * (weights == "ema") + ".jsonl"
    alone, _ = score(run, rows, "--no-compare", "--limit", 2)
    assert alone["rows"] == 2 and "base_exact_match" not in alone


@pytest.mark.slow
def test_the_report_shows_answers_before_and_after_as_text(train, tmp_path, base):
    keys = ("optimizer.lr=0.03", "train.eval_batches=1")
    train(pretrained_config(run := tmp_path / "run", base, *keys))
    questions, markup = ["<script>alert(1)</script>", "Why?"], "</td><img src=x onerror=y>&amp;"
    rows = [alpaca(question, markup) for question in [*questions, "Beyond the limit"]]
    (file := tmp_path / "rows.jsonl").write_text(json_lines(rows))
    flags = ["--answers", file, "--limit", 2, "--max-new-tokens", NEW_TOKENS]
    assert main(["report", *map(str, [run, *flags])]) == 0
    table = (
        (run / "report.html").read_text().partition('class="answers"')[2].partition("</table>")[0]
    )
    cells = re.findall("<td>([^<]*)</td>", table)
    after = one_by_one(export(run / "checkpoints/best", tmp_path / "out"), questions)
    expected = zip(questions, [markup] * 2, one_by_one(base, questions), after, strict=True)
    assert [html.unescape(cell).removesuffix("…") for cell in cells] == [*chain(*expected)]
    assert main(["report", str(run), "--limit", "2"]) == 2


@pytest.mark.slow
def test_a_base_without_the_first_adapter_is_not_called_before(train, tmp_path, base, capsys):
    keys = ("finetune.name=lora", "train.steps=1")
    train(pretrained_config(first := tmp_path / "first", base, *keys))
    adapter = export(first, tmp_path / "adapter", "--adapter")
    train(
        pretrained_config(run := tmp_path / "run", base, *keys, f"finetune.lora.adapter={adapter}")
    )
    (file := tmp_path / "rows.jsonl").write_text(json_lines([alpaca("Why?", "So.")]))
    assert main(["report", str(run), "--answers", str(file), "--max-new-tokens", "1"]) == 0
    assert "<th>Base, without the adapter that" in (run / "report.html").read_text()
    assert f"The base is without {adapter}" in capsys.readouterr().err


def test_each_form_of_row_gives_its_last_answer(tmp_path, base, caplog):
    call = {"type": "function", "function": {"name": "add", "arguments": {}}}
    rows = [
        alpaca("Add", 3, input="1, 2"),
        {"conversations": [{"from": "human", "value": "A"}, {"from": "gpt", "value": "B"}]},
        {"messages": [user("Add"), assistant("", tool_calls=[call])]},
        {"messages": [user("C"), assistant("D"), user("E"), assistant("F"), user("G")]},
        {"prompt": "H", "completion": "I"},
        {"prompt": "J", "chosen": "K", "rejected": "L"},
    ]
    (file := tmp_path / "rows.jsonl").write_text(json_lines(rows))
    template = chat_template_of(AutoTokenizer.from_pretrained(base))
    assert [
        (each.row, [turn.text for turn in each.prompt.conversation.turns], each.expected)
        for each in read_questions(file, template, DatasetOptions(), None)
    ] == [
        (1, ["Add\n1, 2"], "3"),
        (2, ["A"], "B"),
        (4, ["C", "D", "E"], "F"),
        (5, ["H"], "I"),
        (6, ["J"], "K"),
    ]
    assert "left out: 1, first at" in caplog.text


def test_only_spaces_and_unicode_forms_are_normalised():
    assert normalised(" Cafe\u0301\n\tau  lait ", False) == "Caf\u00e9 au lait"
    assert normalised("-5.", False) == "-5."
    assert normalised("Straße", True) == normalised("STRASSE", True)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", "<think>\nIt is 5.\n</think>\n\n4"),
        ("gptoss", "<|channel|>analysis<|message|>5<|end|><|channel|>final<|message|>4"),
    ],
)
def test_a_thought_is_no_part_of_the_answer(base, name, written):
    pytest.importorskip("trl")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = Path(real_template(name)).read_text()
    template = chat_template_of(tokenizer)
    final = FinalText(
        SimpleNamespace(tokenizer=tokenizer, template=template, stop_ids=()), [written]
    )
    assert final(written).strip() == final("4") == "4"


def test_a_special_token_that_is_an_expected_answer_counts(score, base, tmp_path, monkeypatch):
    shutil.copytree(base, folder := tmp_path / "classifier")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<yes>", "<no>", "<other>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    written = tokenizer.convert_tokens_to_ids(["<other>", "<yes>"])
    monkeypatch.setattr(
        "launcher.cli.scoring.answers.answer_in_batches", lambda *_: [(written, True)] * 4
    )
    expected = ["<yes>", "<no>", "", f"<yes>{tokenizer.eos_token}"]
    _, rows = score(folder, [alpaca("Is it?", each) for each in expected])
    assert [row["exact_match"] for row in rows] == [True, False, False, True]
    assert {row["answer"] for row in rows} == {"<yes>"}


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--limit 3", "--limit: it needs --answers or --tasks"),
        ("--answers rows.jsonl --num-fewshot 0", "--num-fewshot: it needs --tasks"),
        ("--answers none.jsonl", "does not exist"),
        ("--answers rows.jsonl train.seed=1", "takes no keys but"),
        ("--answers rows.jsonl --output rows.jsonl", "would replace"),
        ("--answers rows.jsonl --output no/where.jsonl", "cannot be written"),
        ("--answers rows.jsonl", "line 2: this is plain text"),
    ],
)
def test_refusals(tmp_path, monkeypatch, capsys, base, words, problem):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(text := json_lines([alpaca(), {"text": "No answer"}]))
    assert main(["eval", str(base), *words.split()]) == 2
    assert problem in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"rows.jsonl": text}

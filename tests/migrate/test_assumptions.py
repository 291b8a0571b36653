"""What a script leaves implicit must reach the config or the account."""

import pytest

from launcher.migrate.draft import Missing
from launcher.migrate.render import render_account, render_yaml
from launcher.migrate.translate import translate
from tests.migrate.test_translate import SFT, script


def draft_of(flags, before=""):
    return translate(script(flags, before), "old.sh")


def test_variables_taken_as_unset_after_an_unread_source_are_listed():
    before = (
        "A=${EARLY:-1}\nsource ../common.sh\nOWN=7\n"
        'if [ -n "$GATED" ]; then MORE=--swiglu; else MORE=; fi\n[[ -v DEBUG ]] && B=1'
    )
    draft = draft_of("--seq-length ${SEQ:-16} --seed ${OWN:-1} $MORE ${HALF:+--bf16}", before)
    assert draft.values["dataset.seq_length"] == 16 and not draft.with_fate("unsupported")
    for text in (render_yaml(draft, "old.sh"), render_account(draft)):
        assert all(word in text for word in ("../common.sh", "$SEQ", "$GATED", "$DEBUG", "$HALF"))
        assert not any(word in text for word in ("are the same", "EARLY", "OWN"))
    assert "SEQ" not in render_account(draft_of("--seq-length ${SEQ:-16}"))


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ("--tokenizer-type NullTokenizer --vocab-size 1000", 1001),
        ("--tokenizer-type NullTokenizer --vocab-size 1000 --padded-vocab-size 1024", 1024),
        ("--vocab-size 1000", 1000),
    ],
)
def test_the_null_tokenizer_has_a_row_for_its_end_token(flags, size):
    assert draft_of(flags).values["model.vocab_size"] == size


@pytest.mark.parametrize(
    ("on", "off"),
    [("-a", "+a"), ("-eao pipefail", "+ea"), ("-e -o allexport", "+o allexport")],
)
def test_variables_set_under_allexport_reach_env(on, off):
    before = f"A=1\nset {on}\nNCCL_DEBUG=INFO\nset {off}\n(set -a)\nset -- -a\nB=2"
    values = draft_of("", before).values
    assert {key: values[key] for key in values if "env." in key} == {"env.NCCL_DEBUG": "INFO"}


@pytest.mark.parametrize("option", ["-v LR", "-vLR", "-v 'LR[0]'"])
def test_printf_into_a_variable_makes_it_unknown(option):
    draft = draft_of("--lr $LR", f"LR=1e-3\nprintf {option} %s 5e-5")
    assert isinstance(draft.values["optimizer.lr"], Missing)


def test_thinking_is_not_needed_for_indexed_data():
    draft = draft_of(f"{SFT} --enable-thinking true")
    assert "dataset.enable_thinking" not in draft.values and not draft.with_fate("unsupported")
    outcome = draft.outcomes["enable-thinking"]
    assert outcome.fate == "unneeded" and "already tokenised" in outcome.detail


def test_the_residual_after_the_norm_is_unsupported():
    flag = "--apply-residual-connection-post-layernorm"
    draft = draft_of(flag)
    assert [outcome.written for outcome in draft.with_fate("unsupported")] == [flag]
    assert not any("residual" in key for key in draft.values)

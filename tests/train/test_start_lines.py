"""What a run says about itself before its first step."""

import pytest

from tests.support.configs import small_config
from tests.support.ranks import run_training


def start_lines(config, rank, processor_has_bf16):
    from launcher.train import session
    from launcher.train.monitor import record

    lines = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "processor_has_bf16", lambda: processor_has_bf16)
        patch.setattr(record.log, "info", lambda form, *values: lines.append(form % values))
        run_training(config, rank)
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("precision", "processor_has_bf16", "is_advised"),
    [("auto", True, True), ("auto", False, False), ("fp32", True, False)],
)
def test_bf16_is_advised_where_it_is_faster_and_nothing_was_chosen(
    one_rank, tmp_path, precision, processor_has_bf16, is_advised
):
    config = small_config(tmp_path, "train.steps=1", f"train.precision={precision}")
    [text] = one_rank.call(start_lines, config, processor_has_bf16)
    assert "float32" in text
    assert ("train.precision=bf16 is faster" in text) == is_advised

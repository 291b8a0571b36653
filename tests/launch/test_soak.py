import sys

import pytest

from tests.launch.commands import ROOT, launch


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_with_the_unbroken_runs_weights(tmp_path):
    soak = (sys.executable, str(ROOT / "scripts/soak.py"))
    ended = launch(tmp_path, "--kills", "3", "train.device=cpu", program=soak)
    assert "Identical after 3 kills" in ended.stdout

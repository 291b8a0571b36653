"""What an earlier release stored still opens. A new version adds a fixture."""

import json
import shutil
from pathlib import Path

import pytest

from launcher.checkpoint.run_folder import load_config
from launcher.errors import UserError
from launcher.files.manifest import find_checkpoint
from tests.support.configs import losses

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture
def stored(tmp_path):
    """A run of 4 steps on text.txt, saved after 2 by two ranks with a sharded optimizer."""
    return shutil.copytree(FIXTURE, tmp_path / "stored")


@pytest.mark.engine
def test_a_run_of_format_1_resumes(train, stored):
    config = load_config(stored / "run")
    dataset = config.dataset.model_copy(update={"path": str(stored / "text.txt")})
    train(config.model_copy(update={"run_dir": str(stored / "run"), "dataset": dataset}))
    unbroken = json.loads((stored / "unbroken_losses.json").read_text())
    assert losses(stored / "run") == pytest.approx(unbroken, abs=1e-4)


def test_a_newer_format_is_refused_and_not_called_damaged(stored):
    manifest = stored / "run/checkpoints/step_2/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"format 99 is newer.*Upgrade"):
        find_checkpoint(stored / "run")

import pytest

from launcher.checkpoint.run_folder import SWEEP_NAME
from launcher.cli import export
from launcher.errors import UserError


def test_export_of_a_sweep_asks_for_one_of_its_jobs(tmp_path):
    (tmp_path / SWEEP_NAME).write_text("{}")
    with pytest.raises(UserError, match=r"is a sweep\. Name one of its jobs"):
        export.main([str(tmp_path), str(tmp_path / "model")])
    assert not (tmp_path / "model").exists()

from types import SimpleNamespace

import pytest
import yaml

from launcher.cli import migrate
from launcher.cli.compose import compose_config


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs the command on a script's text, and keeps the YAML as the experiment `mine`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    experiment = tmp_path / "conf" / "experiment" / "mine.yaml"
    experiment.parent.mkdir(parents=True)
    selection = ["--config-dir", str(tmp_path / "conf"), "+experiment=mine"]

    def run(text, *options):
        (tmp_path / "old.sh").write_text(text, encoding="utf-8")
        capsys.readouterr()
        status = migrate.main([str(tmp_path / "old.sh"), *options])
        printed = capsys.readouterr()
        experiment.write_text(printed.out, encoding="utf-8")
        return SimpleNamespace(
            status=status,
            yaml=printed.out,
            header=printed.out.partition("\ndefaults:")[0],
            account=" ".join(printed.err.split()),
            values=yaml.safe_load(printed.out),
            selection=selection,
            config=lambda *overrides: compose_config([*selection, *overrides]),
        )

    return run

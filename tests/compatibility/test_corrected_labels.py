"""A run of release 0.1 whose labels have since been corrected is told why, and can go on."""

import json
import re

import pytest

from launcher.cli.compose import compose_config
from launcher.errors import UserError
from tests.compatibility.release import recorded, words


@pytest.mark.engine
def test_the_reason_is_given_and_the_override_goes_on(train, released):
    # The release passed over this field, so it would have stored the very same run.
    data = released / "chat.jsonl"
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    rows[0]["label"] = False
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    overrides = words(recorded("stopped_runs")["sft"]["overrides"], released)
    overrides.append(f"run_dir={released / 'sft'}")

    with pytest.raises(UserError, match=r"earlier release.*`label`.*left out \(1 row\)") as error:
        train(compose_config(overrides))
    (advice,) = re.findall(r"'(checkpoint\.\S+)'", str(error.value))
    assert train(compose_config([*overrides, advice]))["status"] == "finished"

import json

import pytest

from wayfold.rewards.results import TrainResult


@pytest.mark.parametrize("name", ["format_1", "plan_format_1"])
def test_a_stored_result_opens_and_keeps_its_keys(repository, name):
    stored = json.loads((repository / "tests" / "storage" / name / "result.json").read_text())
    result = TrainResult.model_validate(stored)
    assert result.mean_return == stored["return"]
    assert result.model_dump(by_alias=True, exclude_unset=True) == stored
    assert result.summary()[0].startswith(f"Encoder: {stored['tasks']} tasks")

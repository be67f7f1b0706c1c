"""Format 1 left a Keras model's own losses out of `eval/loss`."""

import pytest

from expkit.runs import code_inputs, migration, origin


def setting(value, default=False):
    return {"value": value, "role": "training", "default": default}


@pytest.mark.parametrize(
    ("settings", "has_changed"),
    [
        ({"task.supervised.model": setting("@model.net")}, True),
        ({"task.table.encoder": setting("@model.net")}, True),
        ({"task.table.encoder": setting("@model.mlp", default=True)}, False),
    ],
)
def test_a_stored_loss_is_marked_and_never_compared_with_a_new_one(settings, has_changed):
    now = settings | {code_inputs.RELEASE: setting("0.3", default=True)}
    weights = {"run_id": "a", "inputs": settings, "changes": []}
    record = migration.record({"format_version": 1, "settings": settings, "origin": weights})
    assert any("add_loss" in gap for gap in record["origin"]["gaps"]) == has_changed
    result = migration.result_origin({"weights": weights, "evaluation": settings})
    for earlier in (record["origin"]["inputs"], result["evaluation"], migration.best_origin(settings)):
        assert not origin.differences(earlier, now)
        assert origin.are_comparable(earlier, now, "eval/accuracy")
        for name in ("loss", "eval/loss"):
            assert origin.are_comparable(earlier, now, name) != has_changed
    assert origin.are_comparable(migration.best_origin(now), now, "eval/loss")

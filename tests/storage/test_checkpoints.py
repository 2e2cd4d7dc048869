import json
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from wayfold.algorithms.batches import SimilarityBatch
from wayfold.algorithms.control.exploration import ActionSequence
from wayfold.storage.checkpoints import Checkpoints, digest, flatten, rebuild


def test_a_checkpoint_gives_back_what_was_kept(tmp_path):
    (tmp_path / "metrics").write_text("12345")
    checkpointer, rng = (
        Checkpoints(tmp_path / "kept", tmp_path / "metrics"),
        np.random.default_rng(3),
    )
    batch = SimilarityBatch(*np.zeros((2, 3, 1), np.float32), np.array([0, 1, 0]), np.array([3]))
    rng.random(5)
    checkpointer.save(
        "all", {(1, "a"): [batch, np.eye(3)[:, ::2], np.float32(2), -np.inf, None, rng]}
    )
    again, columns, number, lowest, nothing, rng_again = checkpointer.load("all")[1, "a"]
    assert (type(again), again.groups.tolist()) == (SimilarityBatch, [0, 1, 0])
    assert columns.tolist() == [[1, 0], [0, 0], [0, 1]]
    assert (type(number), number, lowest, nothing) == (np.float32, 2, -np.inf, None)
    assert rng_again.random() == rng.random()
    assert (checkpointer.load("other"), checkpointer.latest()) == (None, (5, None))


def test_a_new_process_rebuilds_a_class_that_it_has_not_imported():
    tree = flatten(ActionSequence(7, [1]), [])
    code = f"from wayfold.storage.checkpoints import rebuild; print(rebuild({tree}, []))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "ActionSequence(seed=7, actions=[1])\n"


@pytest.mark.parametrize(
    "record",
    [
        "os.system",
        "wayfold.setup.x",
        "wayfold.algorithms.batches.np",
        "wayfold.rewards.train.train",
        "wayfold.algorithms.batches.dataclass",
    ],
)
def test_a_checkpoint_can_call_nothing(record):
    with pytest.raises(TypeError, match="no record of wayfold's"):
        rebuild(json.loads(json.dumps({"record": record, "fields": {}})), [])


def test_a_digest_tells_values_and_shapes_apart():
    values = np.arange(6), np.arange(6).reshape(2, 3), np.arange(1, 7)
    assert len({*map(digest, values), digest(np.arange(6))}) == 3


def test_a_digest_outlives_moving_and_renaming_a_class():
    old, new = NamedTuple("Old", [("walks", int)]), NamedTuple("New", [("rollouts", int)])
    assert digest(old(3)) == digest(new(3)) != digest(new(4))

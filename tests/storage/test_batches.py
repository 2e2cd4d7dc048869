import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from wayfold import WayfoldError
from wayfold.algorithms.batches import SimilarityBatch
from wayfold.algorithms.spaces import Layout
from wayfold.storage import batches as batch_files
from wayfold.storage.batches import add_batch, read_batches

GRID = spaces.MultiDiscrete([5, 5]), spaces.Discrete(5)
LOGGED = {
    "episode": ["b", "a", "b", "a", "b"],
    "step": [2, 1, 0, 0, 1],
    "observation": [[4, 2], [0, 1], [3, 1], [0, 0], [4, 1]],
    "action": [0, 0, None, None, 1],
    "group": [90, None, 7, 7, 90],
}


def read(folder, env_spaces=GRID, **changes):
    columns = {name: values for name, values in (LOGGED | changes).items() if values is not None}
    pq.write_table(pa.table(columns), folder / "mine.parquet")
    return next(read_batches(folder, env_spaces))[1]


def check_logged(batch):
    assert batch.observations.tolist() == [[0, 0], [0, 1], [3, 1], [4, 1], [4, 2]]
    assert batch.actions.ravel().tolist() == [0, 0, 0, 1, 0]
    assert (batch.groups.tolist(), batch.lengths.tolist()) == ([0, -1, 0, 1, 1], [2, 3])


def test_a_batch_from_logged_episodes(tmp_path):
    check_logged(read(tmp_path))
    check_logged(read(tmp_path, group=["y", None, "x", "x", "y"]))
    check_logged(
        read(tmp_path, observation=pa.array(LOGGED["observation"], pa.list_(pa.float32(), 2)))
    )
    assert not read(tmp_path, action=None).actions.any()


def test_pandas_may_write_it(tmp_path):
    table = pd.DataFrame(LOGGED).astype({"episode": "category"}).assign(note="ignored")
    table.to_parquet(tmp_path / "Mine.PARQUET")
    (tmp_path / "._Mine.parquet").write_text("a Mac's note on the file")
    ((name, batch),) = read_batches(tmp_path, GRID)
    assert name is None
    check_logged(batch)


def test_what_is_written_is_read_back(tmp_path):
    space = spaces.Dict(at=spaces.Box(-0.1, 0.7, (2,)), card=spaces.Discrete(3, start=-5))
    env_spaces = space, spaces.Discrete(2, start=7)
    rows = np.float32([[-0.1, 0.7, 2], [0.3, 0.1, 0], [0, 0, 1]])
    batch = SimilarityBatch(
        rows, np.float32([[0], [1], [0]]), np.int32([1, -1, 0]), np.array([2, 1])
    )
    path = add_batch(tmp_path, batch, "alice", (Layout.of(env_spaces[0]), Layout.of(env_spaces[1])))
    ((name, found),) = read_batches(tmp_path, env_spaces)
    assert name == "alice"
    np.testing.assert_equal(vars(found), vars(batch))
    assert pq.read_table(path)["action"].to_pylist() == [None, [8], None]


def test_a_folder_stored_in_format_1_still_opens(repository):
    """Never regenerate it: it stands for those that users keep."""
    env = gym.make("wayfold/SparseGrid-v0")
    folder = repository / "tests" / "storage" / "batches_format_1"
    ((_, batch),) = read_batches(folder, (env.observation_space, env.action_space))
    entered = batch.observations[batch.switches & (batch.times > 0)]
    assert {*map(tuple, entered.tolist())} <= {(1, 1), (3, 3), (1, 3), (3, 1), (2, 2)}
    assert batch.group_count > 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"group": None}, "no column group"),
        ({"step": [2, 1, 0, 0, 0]}, "episode 'b', a step is missing or comes twice"),
        ({"step": [3, 2, 1, 1, 2]}, "from the reset"),
        ({"episode": ["b", None, "b", "a", "b"]}, "needs an episode"),
        ({"observation": [[0, 0, 0]] * 5}, "has 3 numbers"),
        ({"observation": [[0, 0]] * 4 + [None]}, "has 0 numbers"),
        ({"observation": [0] * 5}, "has 1 numbers"),
        ({"observation": [[0, 5]] * 5}, r"\[0.0, 5.0\] is not in"),
        ({"observation": [[0, 0.5]] * 5}, "is not in"),
        ({"observation": [[0, np.nan]] * 5}, "NaN"),
        ({"observation": [["0", "1"]] * 5}, "Write numbers"),
        ({"observation": ["0, 1"] * 5}, "has 1 numbers"),
        ({"action": [9] * 5}, "action .* is not in"),
        ({"action": [None] * 4 + [1]}, "null"),
        ({"group": [[1]] * 5}, "is no batch"),
    ],
)
def test_a_faulty_batch_is_explained(tmp_path, changes, cause):
    with pytest.raises(WayfoldError, match=rf"mine\.parquet.*{cause}"):
        read(tmp_path, **changes)


def test_a_box_keeps_its_bounds(tmp_path):
    with pytest.raises(WayfoldError, match="is not in"):
        read(tmp_path, (spaces.Box(0, 3, (2,)), GRID[1]))


def test_damaged_newer_and_oversized_files_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "mine.parquet"
    for write, cause in [
        (lambda: path.write_text("episode,step"), "damaged"),
        (lambda: pq.write_table(pa.table(LOGGED, metadata={"wayfold": "[]"}), path), "damaged"),
        (
            lambda: pq.write_table(pa.table(LOGGED, metadata={"wayfold": '{"format": 2}'}), path),
            "format 2",
        ),
        (lambda: pq.write_table(pa.table(LOGGED).slice(0, 0), path), "no rows"),
    ]:
        write()
        with pytest.raises(WayfoldError, match=cause):
            list(read_batches(tmp_path, GRID))
    monkeypatch.setattr(batch_files, "MAX_STEPS", 4)
    with pytest.raises(WayfoldError, match="may hold"):
        read(tmp_path)

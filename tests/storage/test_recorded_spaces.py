import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from wayfold import WayfoldError
from wayfold.algorithms.spaces import Layout
from wayfold.storage.recorded_spaces import RecordedSpaces, common_spaces, read_recorded_spaces


def test_a_record_keeps_the_layout_of_every_kind_of_space():
    parts = [
        ("z", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])])),
        ("a", spaces.MultiDiscrete([[2, 3]], start=[[1, 0]])),
        ("m", spaces.Box(0, 9, (2, 3), np.uint8)),
    ]
    record = RecordedSpaces((spaces.Dict(parts), spaces.Box(-1, 1, ())), 7, "mine")
    again = RecordedSpaces.from_json(json.loads(json.dumps(record.to_json(), allow_nan=False)))
    assert [*map(Layout.of, again.spaces)] == [*map(Layout.of, record.spaces)]
    assert (again.max_episode_steps, again.env, again.are_inferred) == (7, "mine", False)


def test_inferred_spaces_widen_and_give_way_to_declared_ones():
    def inferred(observations, actions):
        return RecordedSpaces((observations, spaces.Discrete(actions)), actions, are_inferred=True)

    small = inferred(spaces.MultiDiscrete([2, 5]), 2)
    other = inferred(spaces.MultiDiscrete([4, 3], start=[0, -1]), 3)
    assert common_spaces([small, other]) == inferred(spaces.MultiDiscrete([4, 6], start=[0, -1]), 3)
    declared = RecordedSpaces((spaces.Box(0, 9, (2,)), spaces.Discrete(9)), 50, "mine")
    assert common_spaces([small, declared]) == declared
    with pytest.raises(WayfoldError, match="different environments"):
        common_spaces([small, inferred(spaces.Discrete(2), 2)])


@pytest.mark.parametrize(
    "observation",
    [{"box": [10**6] * 3}, {"discrete": 10**9, "start": 0}, {"discrete": 0, "start": 0}, "text"],
)
def test_a_faulty_record_is_explained(tmp_path, observation):
    record = RecordedSpaces((spaces.Discrete(2), spaces.Discrete(2)), 1).to_json()
    header = json.dumps({"spaces": record | {"observation": observation}})
    pq.write_table(pa.table({"step": [0]}, metadata={"wayfold": header}), tmp_path / "a.parquet")
    with pytest.raises(WayfoldError, match=r"a\.parquet"):
        read_recorded_spaces(tmp_path)

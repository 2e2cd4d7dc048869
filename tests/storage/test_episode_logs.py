import json
import warnings

import minari
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from wayfold import WayfoldError
from wayfold.storage import episode_logs
from wayfold.storage.episode_logs import read_episode_log

LOG = {
    "episode": ["b", "a", "b", "a", "b"],
    "step": [2, 1, 0, 0, 1],
    "observation": [[4, 2], [0, 1], [3, 1], [0, 0], [4, 1]],
    "action": [0, 2, None, None, 1],
    "reward": [0.5, -1, None, None, 0],
}
NESTED = spaces.Dict(
    at=spaces.Box(-1, 1, (2,)),
    hand=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiBinary(2)]),
)


def read(folder, env_spaces=None, **changes):
    columns = {name: values for name, values in (LOG | changes).items() if values is not None}
    pq.write_table(pa.table(columns), folder / "log.parquet")
    return read_episode_log(folder / "log.parquet", env_spaces)


def contents(log):
    return [
        (np.array(each.episode.observations).tolist(), each.episode.actions, each.rewards)
        for each in log.rollouts
    ]


EXPECTED = [([[0, 0], [0, 1]], [2], [-1]), ([[3, 1], [4, 1], [4, 2]], [1, 0], [0, 0.5])]


def test_a_parquet_log_gives_its_episodes_and_the_smallest_spaces(tmp_path):
    log = read(tmp_path, stage=[*"vwxyz"], terminated=[True, False, False, False, False])
    assert contents(log) == EXPECTED
    assert log.spaces == (spaces.MultiDiscrete([5, 3]), spaces.Discrete(3))
    assert [info["stage"] for info in log.rollouts[1].episode.infos] == [*"xzv"]
    assert [rollout.terminated for rollout in log.rollouts] == [False, True]
    assert (log.are_spaces_inferred, log.has_rewards) == (True, True)
    assert not read(tmp_path, reward=None).has_rewards


@pytest.mark.parametrize(
    "changes",
    [
        {"action": [[0.0], [2.0], None, None, [1.0]]},
        {"action": [0, 2, -1, -1, 1], "reward": [0.5, -1, 0, 0, 0]},
        {"action": [0, 2, np.nan, np.nan, 1], "reward": [0.5, -1, np.nan, np.nan, 0]},
        {"observation": pa.array(LOG["observation"], pa.list_(pa.float32(), 2))},
        {"observation": pa.array(LOG["observation"], pa.large_list(pa.uint8()))},
        {"episode": pa.array(LOG["episode"]).dictionary_encode(), "step": [2.0, 1, 0, 0, 1]},
    ],
)
def test_other_types_and_placeholders_read_alike(tmp_path, changes):
    log = read(tmp_path, **changes)
    assert contents(log) == EXPECTED
    assert log.spaces == (spaces.MultiDiscrete([5, 3]), spaces.Discrete(3))


def test_a_folder_may_split_episodes_or_number_them_again(tmp_path):
    frame = pd.DataFrame(LOG)
    frame.to_parquet(tmp_path / "by_episode", partition_cols=["episode"])
    for name in ("split", "again"):
        (tmp_path / name).mkdir()
    frame[:3].to_parquet(tmp_path / "split" / "0.parquet")
    frame[3:].to_parquet(tmp_path / "split" / "1.parquet")
    frame[frame.episode == "a"].assign(episode=0).to_parquet(tmp_path / "again" / "0.parquet")
    frame[frame.episode == "b"].assign(episode=0).to_parquet(tmp_path / "again" / "1.parquet")
    for name in ("by_episode", "split", "again"):
        assert contents(read_episode_log(tmp_path / name)) == EXPECTED


@pytest.mark.parametrize(
    ("observations", "space"),
    [
        ([3, 1, 2, 1, 1], spaces.Discrete(4)),
        ([-2, 1, 0, 1, 1], spaces.Discrete(4, start=-2)),
        ([[2020, 1]] * 4 + [[2022, 0]], spaces.MultiDiscrete([3, 2], start=[2020, 0])),
        ([[0, 1]] * 4 + [[900, 0]], spaces.Box(-np.inf, np.inf, (2,), np.float64)),
        ([0.1, 1, 2, 3, 4], spaces.Box(-np.inf, np.inf, (), np.float64)),
    ],
)
def test_spaces_are_inferred_from_the_values(tmp_path, observations, space):
    log = read(tmp_path, observation=observations)
    assert log.spaces[0] == space
    assert np.array(log.rollouts[1].episode.observations[-1]).tolist() == observations[0]


def test_an_environment_gives_the_rows_their_structure(tmp_path):
    log = read(tmp_path, (NESTED, spaces.Discrete(9)), observation=[[0.5, -1, 6, 0, 1]] * 5)
    observation = log.rollouts[0].episode.observations[0]
    assert observation in NESTED
    np.testing.assert_equal(observation, {"at": [0.5, -1], "hand": (6, [0, 1])})
    with pytest.raises(WayfoldError, match="has 2 numbers"):
        read(tmp_path, (NESTED, spaces.Discrete(9)))
    with pytest.raises(WayfoldError, match=r"action \[2.0\] is not in"):
        read(tmp_path, (spaces.MultiDiscrete([5, 5]), spaces.Discrete(2)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"action": None}, "no column action, only episode, step, observation, reward"),
        ({"step": [3, 2, 1, 1, 2]}, "from the reset"),
        ({"action": [None, None, 1, 2, 0]}, "Move each action and its reward down one row"),
        ({"reward": [None, None, 0, -1, 0.5]}, "reward holds null"),
        ({"reward": [np.inf, 0, 0, 0, 0]}, "finite"),
        ({"reward": [[0, 1]] * 5}, "one number"),
        ({"observation": [[0]] * 4 + [[0, 1]]}, "lists of 1 and of 2 numbers"),
        ({"observation": ["[0, 1]"] * 5}, "Write numbers"),
        ({"episode": [*"abcde"], "step": [0] * 5}, "no steps"),
    ],
)
def test_a_faulty_log_is_explained(tmp_path, changes, cause):
    with pytest.raises(WayfoldError, match=rf"log\.parquet.*{cause}"):
        read(tmp_path, **changes)


def test_what_is_no_log_or_too_large_is_refused(tmp_path, monkeypatch):
    (tmp_path / "log.csv").write_text("episode,step\n0,0\n")
    for name, cause in [
        ("gone", "does not exist"),
        ("log.csv", "neither Parquet"),
        ("", "neither"),
    ]:
        with pytest.raises(WayfoldError, match=cause):
            read_episode_log(tmp_path / name)
    monkeypatch.setattr(episode_logs, "MAX_STEPS", 4)
    with pytest.raises(WayfoldError, match="may hold"):
        read(tmp_path)


@pytest.fixture
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and the like.
        yield tmp_path


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_gives_back_what_was_played(minari_root, data_format):
    observations = {
        "at": np.float32([[0, 0.5], [1, -1], [0.25, 0]]),
        "hand": (np.array([5, 7, 6]), np.int8([[0, 1], [1, 1], [0, 0]])),
    }
    buffer = EpisodeBuffer(
        observations=observations,
        actions=np.array([1, 0]),
        rewards=[0.0, 2.5],
        terminations=[False, True],
        truncations=[False, False],
        infos={"stage": ["key", "key", "door"], "deep": {"count": [0, 1, 2]}},
    )
    minari.create_dataset_from_buffers(
        "mine-v0",
        [buffer],
        observation_space=NESTED,
        action_space=spaces.Discrete(2),
        data_format=data_format,
    )
    for folder in (minari_root / "mine-v0", minari_root / "mine-v0" / "data"):
        log = read_episode_log(folder)
        (rollout,) = log.rollouts
        assert log.spaces == (NESTED, spaces.Discrete(2))
        np.testing.assert_equal(
            rollout.episode.observations[1], {"at": [1, -1], "hand": (7, [1, 1])}
        )
        assert (rollout.episode.actions, rollout.rewards) == ([1, 0], [0, 2.5])
        assert rollout.episode.infos[2] == {"stage": "door", "deep": {"count": 2}}
        assert rollout.terminated
    with pytest.raises(WayfoldError, match="Its spaces are"):
        read_episode_log(folder, (spaces.Discrete(2), spaces.Discrete(2)))


def test_a_damaged_minari_data_set_is_explained(minari_root):
    buffer = EpisodeBuffer(
        observations=[0, 1], actions=[0], rewards=[1.0], terminations=[False], truncations=[True]
    )
    both = {"observation_space": spaces.Discrete(2), "action_space": spaces.Discrete(2)}
    data = minari.create_dataset_from_buffers("mine-v0", [buffer], **both).storage.data_path
    assert read_episode_log(data).rollouts[0].rewards == [1]

    (data / "main_data.hdf5").write_text("cut short")
    with pytest.raises(WayfoldError, match="is damaged"):
        read_episode_log(data)
    metadata = json.loads((data / "metadata.json").read_text())
    del metadata["action_space"]
    (data / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(WayfoldError, match="records no spaces"):
        read_episode_log(data)

from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import wayfold
from wayfold.algorithms.actions import ActionMap
from wayfold.algorithms.control.agent import POLICY_TYPES
from wayfold.algorithms.control.policies import NetworkPolicy, Policy
from wayfold.algorithms.encoder.codec import Codec
from wayfold.algorithms.encoder.encoder import MEMORIES
from wayfold.algorithms.encoder.inputs import CODECS, EncoderInputs, codec_for, layout_for
from wayfold.algorithms.encoder.memory import Memory
from wayfold.algorithms.encoder.observed_switches import ObservedSwitches, Switch
from wayfold.algorithms.spaces import Layout, Part
from wayfold.storage.agents import write_encoder, write_machines, write_policy
from wayfold.storage.options import RunOptions
from wayfold.storage.run import RunResult
from wayfold.storage.run_folder import new_run


def saved(folder, encoder, policy=None):
    with new_run("train", RunOptions(out=folder)) as run:
        write_encoder(run.path, encoder)
        if policy:
            write_policy(run.path, policy)
        return run.finish(RunResult(), "")


def test_a_saved_agent_acts_as_before(tmp_path, grid_encoder, random_episode):
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=shape), rng.normal(size=shape[0])) for shape in [(30, 26), (5, 30)]]
    before = wayfold.Agent(grid_encoder, NetworkPolicy(layers, ActionMap.discrete(-2, 5)))
    after = wayfold.load(saved(tmp_path, before.encoder, before.policy))
    observations = random_episode(gym.make("wayfold/Grid-v0", max_episode_steps=500))[0]
    actions = [before.act(observation) for observation in observations]
    assert len(set(actions)) > 1
    assert [after.act(observation) for observation in observations] == actions
    np.testing.assert_array_equal(after.embed(observations), before.embed(observations))


def test_a_run_stored_in_format_1_still_plays(repository):
    """Never regenerate this run: it stands for those that users keep."""
    agent = wayfold.load(repository / "tests" / "storage" / "format_1")
    env = gym.make("wayfold/SparseGrid-v0", size=(5, 1), targets=[(0, 0), (4, 0)])
    (observation, _), total = env.reset(seed=0), 0
    for _ in range(100):
        observation, reward, *_ = env.step(agent.act(observation))
        total += reward
    assert total == 25


def test_a_run_without_a_policy_embeds_but_does_not_act(tmp_path, grid_encoder):
    agent = wayfold.load(saved(tmp_path, grid_encoder))
    assert len(set(agent.tasks([(0, 1), (1, 1)]))) == 2
    with pytest.raises(wayfold.WayfoldError, match="no policy"):
        agent.act((0, 1))


def test_a_cut_file_is_explained(tmp_path, grid_encoder):
    file = saved(tmp_path, grid_encoder).path / "encoder.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(wayfold.WayfoldError, match="missing or damaged"):
        wayfold.load(tmp_path)


def test_an_unfinished_run_is_explained(tmp_path):
    with pytest.raises(wayfold.WayfoldError, match="not a finished run"):
        wayfold.load(tmp_path)


@dataclass(frozen=True)
class Brightness(Codec):
    """A codec for images, whose one feature is the mean pixel over a fitted scale."""

    kind = "brightness"
    scale: np.ndarray
    bounds = np.zeros(1), np.full(1, np.inf)

    @classmethod
    def accepts(cls, space):
        return len(space.shape) == 3

    @classmethod
    def layout_for(cls, space):
        zeros = [0] * np.prod(space.shape)
        return Layout((Part([], zeros, zeros),))

    @classmethod
    def fit(cls, space, rows):
        return cls(cls.layout_for(space), np.float32([rows.max()]))

    def encode(self, rows):
        return rows.mean(axis=-1, keepdims=True) / self.scale

    def to_arrays(self):
        return {"scale": self.scale}

    @classmethod
    def from_arrays(cls, layout, arrays):
        return cls(layout, **arrays)


@dataclass(frozen=True)
class Counter(Memory):
    """A memory that adds up the first feature. Its task is the sum's parity."""

    kind = "counter"
    dimension, task_count = 1, 2

    def update(self, features, state):
        return state + features[..., :1]

    def classify(self, states):
        return states[..., 0].astype(int) % 2

    def snap(self, states):
        return np.floor(states) % 2

    def with_extra_features(self, count):
        return self

    def to_arrays(self):
        return {}

    @classmethod
    def from_arrays(cls, arrays, **common):
        return cls(**common)


def test_another_codec_and_memory_need_only_be_registered(tmp_path, request):
    for registry, kind in (CODECS, Brightness), (MEMORIES, Counter):
        registry.insert(0, kind)
        request.addfinalizer(partial(registry.remove, kind))
    space = gym.spaces.Box(0, 255, (2, 2, 3), np.uint8)
    images = [np.full(space.shape, value) for value in (0, 200, 0, 200)]
    codec = codec_for(space).fit(space, layout_for(space).rows(images))
    before = wayfold.Encoder(EncoderInputs(codec), [Counter(experts=("alice",))])
    after = wayfold.load(saved(tmp_path, before)).encoder
    after.check_spaces(space, gym.spaces.Discrete(2))
    assert after.blocks == before.blocks
    assert after.tasks(images).tolist() == [0, 1, 1, 0]


def test_a_registered_kind_of_policy_is_saved_and_loaded(tmp_path, grid_encoder, monkeypatch):
    @dataclass
    class ConstantPolicy(Policy):
        action: np.ndarray
        actions = ActionMap.discrete(0, 5)

        def act(self, inputs, masks=None):
            return self.action[0]

        def to_tensors(self):
            return {"kind": "constant"}, {"action": self.action}

        @classmethod
        def from_tensors(cls, description, tensors):
            return cls(tensors["action"])

    monkeypatch.setitem(POLICY_TYPES, "constant", ConstantPolicy)
    agent = wayfold.load(saved(tmp_path, grid_encoder, ConstantPolicy(np.array([3]))))
    assert agent.act((0, 1)) == 3


def test_the_graph_of_a_machine_names_the_columns(tmp_path):
    machine = ObservedSwitches(["alice"], 2, [Switch(0, 1, 9, 1, [[6, 0]], None, [])])
    write_machines(tmp_path, [machine], ["stop", "weather"])
    assert 'b0_0 -> b0_1 [label="(stop=6, weather=0)"]' in (tmp_path / "machine.dot").read_text()

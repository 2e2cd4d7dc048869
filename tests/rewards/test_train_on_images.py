import sys

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest

import wayfold
from wayfold.algorithms.encoder import image_training
from wayfold.envs.experts import numbering, observed

pytestmark = pytest.mark.usefixtures("local_ray")
QUICK = {
    "learner": {"batch_steps": 500, "held_out_steps": 500},
    "dqn": {"max_steps": 4_096, "evaluation_episodes": 6, "test_episodes": 6, "width": 64},
}


class Corridor(gym.Env):
    """Four cells, whose ends are rewarded in turn, in a noisy picture. It enforces its mask."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 1, (1, 20, 20)),
        mission=gym.spaces.Text(30),
        action_mask=gym.spaces.MultiBinary(2),
        clock=gym.spaces.Box(0, 20, ()),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.task, self.time = 1, 0, 0
        return self.shown(), {"task": 0}

    def step(self, action):
        self.cell, self.time = self.cell + 2 * int(action) - 1, self.time + 1
        assert 0 <= self.cell <= 3
        self.task ^= (reached := self.cell == 3 * self.task)
        return self.shown(), float(reached), False, self.time == 19, {"task": self.task}

    def shown(self):
        image = np.float32(self.np_random.uniform(0, 0.3, (1, 20, 20)))
        image[:, 5:15, 5 * self.cell : 5 * self.cell + 5] += 0.7
        mask, clock = np.int8([self.cell > 0, self.cell < 3]), np.float32(self.time)
        return {"image": image, "mission": "to and fro", "action_mask": mask, "clock": clock}


@pytest.fixture(scope="module", autouse=True)
def few_updates():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_training, "UPDATES", 150)
        yield


@pytest.fixture(scope="module")
def run(local_ray, few_updates, tmp_path_factory):
    config = QUICK | {"learner": QUICK["learner"] | {"keys": ["image", "mission"]}}
    return wayfold.train(Corridor, numbering, config=config, out=tmp_path_factory.mktemp("run"))


def test_it_learns_the_tasks_and_the_best_policy(run):
    assert (run.tasks, run.task_accuracy, run.mean_return) == (2, 1, 7)
    page = run.report.read_text()
    assert "Frames that switch a task" in page
    assert "One episode of the agent" in page


def test_the_agent_plays_a_vector_environment(run):
    agent, envs, state, total = wayfold.load(run), gym.vector.SyncVectorEnv([Corridor] * 3), None, 0
    observations, _ = envs.reset(seed=0)
    for _ in range(19):
        actions, state = agent.predict(observations, state)
        observations, rewards, *_ = envs.step(actions)
        total += rewards
    assert total.tolist() == [7] * 3


def test_the_encoder_reads_only_its_keys_and_the_policy_all(run):
    env = wayfold.TaskAwareObservation(Corridor(), run, keep_dict=True)
    shown, _ = env.reset(seed=0)
    assert shown.keys() == {*Corridor.observation_space.keys(), "embedding"}
    inputs = wayfold.load(run).encoder.inputs
    rows = np.array([inputs.row(shown | {"clock": clock}, None) for clock in (0, 9)])
    features = inputs.encode(rows)
    np.testing.assert_array_equal(*features)
    assert not np.array_equal(*inputs.policy_features(rows, features))


def test_a_folder_of_frames_needs_no_environment(tmp_path):
    folder = wayfold.judge(Corridor, numbering, steps=2_000, out=tmp_path / "folder")
    run = wayfold.train(expert=folder, policy="none", out=tmp_path / "run")
    assert (run.tasks, run.task_accuracy) == (2, 1)


@pytest.mark.slow
def test_servers_sweeps_and_observed_rewards_take_images_too(tmp_path):
    where = {"listen": "127.0.0.1:0", "invite": tmp_path / "a.invite", "background": True}
    config = QUICK | {"sweep": {"space": {"learner.dimension": [8]}}}
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # No server could import it.
    with wayfold.serve(Corridor, numbering, **where):
        experts = [where["invite"], observed]
        run = wayfold.sweep(Corridor, experts, trainer="match", config=config, out=tmp_path / "run")
    assert [expert.verdict for expert in run.experts] == ["agrees"] * 2

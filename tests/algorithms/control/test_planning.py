import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

from wayfold import Agent, Expert, WayfoldError
from wayfold.algorithms.control.options import PlanOptions
from wayfold.algorithms.control.planning import covering_sequences, explore_tasks, make_plan
from wayfold.algorithms.control.systematic_exploration import SystematicExplorer
from wayfold.algorithms.encoder.options import LearnerOptions
from wayfold.algorithms.encoder.training import learn_encoder_exactly
from wayfold.envs.experts import numbering, office3
from wayfold.envs.wrappers import RolloutRecorder
from wayfold.experts.worker import ExpertWorker


class Vault(gym.Env):
    """A corridor with a key at 0, a door between 4 and 5 that needs it, and 10 to gain at 7.

    Leaving at 3 gives 1. With probability `slip`, a move goes the other way.
    """

    observation_space = gym.spaces.Discrete(8)
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, slip=0.0):
        self.slip = slip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.key = 2, False
        return self.position, {"task": self.key}

    def step(self, action):
        move = -action if self.np_random.random() < self.slip else action
        self.position = int(np.clip(self.position + move, 0, 7 if self.key else 4))
        self.key |= self.position == 0
        reward = 10 * (self.position == 7) + (self.position == 3 and action == 0)
        return self.position, reward, reward > 0, False, {"task": self.key}


def explored(env, horizon, may_give_up=False):
    explorer = SystematicExplorer(
        env, horizon, PlanOptions(), np.random.default_rng(0), may_give_up=may_give_up
    )
    explorer.explore_until_repeats()
    return explorer


def planned(env, horizon, expert=numbering):
    explorer, worker = (
        explored(env, horizon),
        ExpertWorker.with_simulator(expert, env, np.random.default_rng(0)),
    )
    batches, by_action = explore_tasks(
        explorer, lambda _: {"expert": worker.judge(explorer.rollouts)}
    )
    options = LearnerOptions(previous_action=by_action or None)
    encoder = learn_encoder_exactly(
        batches,
        (env.observation_space, env.action_space),
        options,
        seed=0,
        log_metrics=len,
        reused=None,
    )

    def get_rewards(rollouts):
        return [np.array(rollout.rewards) for rollout in rollouts]

    def test(policy):
        rollouts, episodes = [], 1 if explorer.is_deterministic else 40
        for seed in range(explorer.steps, explorer.steps + episodes):
            play(Agent(encoder, policy), RolloutRecorder(env, rollouts), seed)
        return rollouts

    return Agent(encoder, make_plan(explorer, encoder, None, get_rewards, 0.99, test)[0]), explorer


def play(agent, env, seed=0):
    (observation, _), rewards, ended = env.reset(seed=seed), [], False
    agent.reset()
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
        rewards.append(reward)
        ended = terminated or truncated
    return rewards


def test_office_world_is_solved_in_the_published_number_of_steps():
    env = gym.make("wayfold/Office3-v0")
    agent, explorer = planned(env, 1_000, office3)
    assert play(agent, env) == [0] * 28 + [1]
    assert explorer.steps <= 5_000
    assert (
        sum(len(sequence.actions) for sequence in covering_sequences(explorer, agent.encoder))
        == explorer.steps
    )


@pytest.mark.slow
def test_slippery_moves_are_learned():
    env = gym.make("wayfold/SparseGrid-v0", slip=0.2)
    agent, explorer = planned(env, 100)
    mean = np.mean([sum(play(agent, env, seed)) for seed in range(60)])
    assert mean >= 0.97 * env.unwrapped.optimal_return(100)
    assert not explorer.is_deterministic


@pytest.mark.parametrize("slip", [0, 0.1])
def test_a_move_that_works_only_under_one_task_is_found(slip):
    env = TimeLimit(Vault(slip), 60)
    agent, _ = planned(env, 60)
    episodes = [play(agent, env, seed) for seed in range(20)]
    assert {sum(rewards) for rewards in episodes} == {10}
    assert min(map(len, episodes)) == 9


def test_a_mistaken_expert_is_not_trusted_with_one_look():
    rng, env = np.random.default_rng(0), gym.make("wayfold/Grid-v0")
    sloppy = Expert.from_task(lambda e: [i["task"] + (rng.random() < 0.1) for i in e.infos])
    explorer, worker = explored(env, 100), ExpertWorker.with_simulator(sloppy, env, rng)
    assert explore_tasks(explorer, lambda _: {"expert": worker.judge(explorer.rollouts)}) is None


def test_continuous_observations_are_refused_or_given_up():
    with pytest.raises(WayfoldError, match="`policy='dqn'`"):
        explored(gym.make("wayfold/Arena-v0"), 150)
    assert explored(gym.make("wayfold/Arena-v0"), 150, may_give_up=True).is_given_up

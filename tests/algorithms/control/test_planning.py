import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

from wayfold import Agent, Expert, WayfoldError
from wayfold.algorithms.control.options import PlanOptions
from wayfold.algorithms.control.surveying import covering_sequences, explore_tasks, make_plan
from wayfold.algorithms.control.systematic_exploration import SystematicExplorer
from wayfold.algorithms.encoder.options import LearnerOptions
from wayfold.algorithms.encoder.training import learn_encoder_exactly
from wayfold.envs.experts import numbering, office3
from wayfold.envs.wrappers import RolloutRecorder
from wayfold.experts.worker import ExpertWorker


class Vault(gym.Env):
    """A corridor with a key at 0, a door between 4 and 5 that needs it, and 10 to gain at 7.

    Leaving at 3 pays 1. With probability `slip`, a move goes the other way.
    """

    observation_space = gym.spaces.Discrete(8)
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, slip=0.0):
        self.slip = slip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.key = 2, False
        return self.place, {"task": self.key}

    def step(self, action):
        move = -action if self.np_random.random() < self.slip else action
        self.place = int(np.clip(self.place + move, 0, 7 if self.key else 4))
        self.key |= self.place == 0
        pay = 10 * (self.place == 7) + (self.place == 3 and action == 0)
        return self.place, pay, pay > 0, False, {"task": self.key}


def surveyed(env, horizon, brief=False):
    survey = SystematicExplorer(
        env, horizon, PlanOptions(), np.random.default_rng(0), may_give_up=brief
    )
    survey.explore_until_repeats()
    return survey


def planned(env, horizon, expert=numbering):
    survey, desk = (
        surveyed(env, horizon),
        ExpertWorker.with_simulator(expert, env, np.random.default_rng(0)),
    )
    history, by_action = explore_tasks(survey, lambda _: {"expert": desk.judge(survey.rollouts)})
    settings = LearnerOptions(previous_action=by_action or None)
    encoder = learn_encoder_exactly(
        history,
        (env.observation_space, env.action_space),
        settings,
        seed=0,
        log_metrics=len,
        reused=None,
    )

    def pay(walks):
        return [np.array(walk.rewards) for walk in walks]

    def test(policy):
        walks, episodes = [], 1 if survey.is_deterministic else 40
        for seed in range(survey.steps, survey.steps + episodes):
            play(Agent(encoder, policy), RolloutRecorder(env, walks), seed)
        return walks

    return Agent(encoder, make_plan(survey, encoder, None, pay, 0.99, test)[0]), survey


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
    agent, survey = planned(env, 1_000, office3)
    assert play(agent, env) == [0] * 28 + [1]
    assert survey.steps <= 5_000
    assert (
        sum(len(route.actions) for route in covering_sequences(survey, agent.encoder))
        == survey.steps
    )


def test_slippery_moves_are_learned():
    env = gym.make("wayfold/SparseGrid-v0", slip=0.2)
    agent, survey = planned(env, 100)
    mean = np.mean([sum(play(agent, env, seed)) for seed in range(60)])
    assert mean >= 0.97 * env.unwrapped.optimal_return(100)
    assert not survey.is_deterministic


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
    survey, desk = surveyed(env, 100), ExpertWorker.with_simulator(sloppy, env, rng)
    assert explore_tasks(survey, lambda _: {"expert": desk.judge(survey.rollouts)}) is None


def test_continuous_observations_are_refused_or_given_up():
    with pytest.raises(WayfoldError, match="`policy='dqn'`"):
        surveyed(gym.make("wayfold/Arena-v0"), 150)
    assert surveyed(gym.make("wayfold/Arena-v0"), 150, brief=True).is_given_up

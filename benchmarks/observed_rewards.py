"""Train from observed rewards alone, with default settings, and score each agent from outside.

python benchmarks/observed_rewards.py sparse noisy_courier RepeatPreviousHard tiger --seeds 5

The names are those of `memories.PROBLEMS`. `office` uses a plan, and `arena_judged` has a judge.
"""

from functools import partial
from traceback import walk_stack

import gymnasium as gym
import numpy as np
from memories import PROBLEMS, NoisyReward
from tabling import over_seeds

import wayfold
from rewards import FIRST_SEED, play
from wayfold.algorithms.control.evaluation import evaluate
from wayfold.envs.experts import numbering, observed

SCORED_STEPS = 20_000


class StepLog(gym.Wrapper):
    """Each step, in any process, adds a letter to a file: t in a test of a policy, or else s."""

    def __init__(self, make, path):
        super().__init__(make())
        self.file = path.open("ab", buffering=0)

    def reset(self, **options):
        is_test = any(frame.f_code is evaluate.__code__ for frame, _ in walk_stack(None))
        self.letter = b"t" if is_test else b"s"
        return self.env.reset(**options)

    def step(self, action):
        self.file.write(self.letter)
        return self.env.step(action)


def score(agent, env):
    """The mean return without any noise on the reward, and its share of the optimum if known."""
    env = env.env if isinstance(env, NoisyReward) else env
    returns, steps = [], 0
    while steps < SCORED_STEPS:
        agent.reset()
        _, actions, _, total = play(env, agent.act, FIRST_SEED + len(returns))
        returns.append(total)
        steps += len(actions)
    figures = {"return": np.mean(returns)}
    if solve := getattr(env.unwrapped, "optimal_return", None):
        figures["share"] = np.mean(returns) / solve(
            env.spec.max_episode_steps if env.spec else 1_000
        )
    return figures


def measure(make, seed, folder, expert=observed, policy="dqn"):
    log = folder / "steps"
    counted = partial(StepLog, make, log)
    run = wayfold.train(counted, expert, policy=policy, seed=seed, out=folder / "run")
    letters = log.read_bytes()
    return score(wayfold.load(run), make()) | {
        "tasks": run.tasks,
        "accuracy": run.task_accuracy or np.nan,
        "steps": letters.count(b"s"),
        "of the policy": run.policy_steps,
        "with its tests": len(letters),
    }


if __name__ == "__main__":
    measures = {name: partial(measure, make) for name, make in PROBLEMS.items()}
    measures["office"] = partial(measures["office"], policy="plan")
    measures["arena_judged"] = partial(measures["arena"], expert=numbering)
    over_seeds(__doc__, measures)

"""Train from observed rewards alone, with default settings, and score each agent from outside.

python benchmarks/observed_rewards.py sparse noisy_courier RepeatPreviousHard tiger --seeds 5

The names are those of `memories.PROBLEMS`. `office` uses a plan, `arena_judged` has a judge,
and `log` has only logged episodes.
"""

from functools import partial

import numpy as np
import pandas as pd
from memories import PROBLEMS, NoisyReward
from step_log import StepLog, counts
from tabling import over_seeds

import wayfold
from rewards import FIRST_SEED, play, task_accuracy
from wayfold.algorithms.control.agent import Agent
from wayfold.algorithms.control.options import DqnOptions
from wayfold.algorithms.encoder.inputs import layout_for
from wayfold.algorithms.encoder.register_training import memoryless_encoder
from wayfold.algorithms.episodes import Rollout
from wayfold.envs.experts import numbering, observed
from wayfold.envs.factory import EnvSource
from wayfold.experts.episode_sources import rollouts_to_batch
from wayfold.rewards.policies.network import policy_training

SCORED_STEPS = 20_000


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


def measure(make, seed, folder, expert=observed, policy="dqn", config=None):
    log = folder / "steps"
    counted = partial(StepLog, make, log)
    run = wayfold.train(
        counted, expert, policy=policy, seed=seed, config=config, out=folder / "run"
    )
    return score(wayfold.load(run), make()) | {
        "tasks": run.tasks,
        "accuracy": run.task_accuracy or np.nan,
        "of the policy": run.policy_steps,
        **counts(log),
    }


def within_limit(make, seed, folder, limit=100_000):
    """Also score the same run as it stood after `limit` steps, if it went on for longer."""
    whole = cut = measure(make, seed, folder)
    if whole["steps"] > limit:
        left = limit - whole["steps"] + whole["of the policy"]
        (folder := folder / "cut").mkdir()
        cut = measure(make, seed, folder, config={"dqn": {"max_steps": left - left % 512}})
    return whole | {"share at the limit": cut["share"]}


def alone(make, seed, folder):
    """The same DQN on the bare observation, which random steps serve only to scale."""
    env, rollouts = make(), []
    env.action_space.seed(seed)
    while sum(rollout.steps for rollout in rollouts) < 4_000:
        rollouts.append(rollout := Rollout.begin(env, len(rollouts)))
        while not rollout.ended:
            rollout.step(env, env.action_space.sample())
    spaces = env.observation_space, env.action_space
    encoder = memoryless_encoder(
        rollouts_to_batch(rollouts, [*map(layout_for, spaces)]), spaces, ()
    )
    training = policy_training("dqn", EnvSource.of(make, {}), encoder, DqnOptions(), seed)
    return score(Agent(encoder, training.run().policy), env)


def from_log(seed, folder, steps=50_000):
    """Learn from a Parquet file of random steps on the sparse grid, with no environment."""
    env, rows = PROBLEMS["sparse"](), []
    env.action_space.seed(seed)
    while len(rows) < steps - env.spec.max_episode_steps:
        rollout = Rollout.begin(env, number := seed * steps + len(rows))
        while not rollout.ended:
            rollout.step(env, int(env.action_space.sample()))
        episode = rollout.episode
        columns = episode.observations, [None, *episode.actions], [None, *rollout.rewards]
        for step, (observation, action, reward) in enumerate(zip(*columns, strict=True)):
            row = {"observation": observation.tolist(), "action": action, "reward": reward}
            rows.append({"episode": number, "step": step} | row)
    pd.DataFrame(rows).to_parquet(log := folder / "log.parquet")
    batches = wayfold.judge(episodes=log, seed=seed, out=folder / "batches")
    run = wayfold.train(expert=batches, policy="none", seed=seed, out=folder / "run")
    return {"tasks": run.tasks, "accuracy": task_accuracy(wayfold.load(run), env)}


if __name__ == "__main__":
    measures = {name: partial(measure, make) for name, make in PROBLEMS.items()}
    for name in "courier", "noisy_courier":
        measures[name] = partial(within_limit, PROBLEMS[name])
    measures |= {f"{name}_alone": partial(alone, PROBLEMS[name]) for name in ("cartpole", "taxi")}
    measures["office"] = partial(measures["office"], policy="plan")
    measures["arena_judged"] = partial(measures["arena"], expert=numbering)
    over_seeds(__doc__, measures | {"log": from_log})

"""Train with default settings over several seeds, and score the saved agents from outside.

python benchmarks/rewards.py grid sparse --seeds 5
python benchmarks/rewards.py grid --trainer triplet --policy none
"""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import zoo
from contests import first_card
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix
from tabling import print_figures

import wayfold
from wayfold.distributed.runtime import ray_running

REGISTERED = {
    "grid": "wayfold/Grid-v0",
    "sparse": "wayfold/SparseGrid-v0",
    "workshop": "wayfold/Workshop-v0",
    "courier": "wayfold/Courier-v0",
    "repeat_first": "popgym.envs:popgym-RepeatFirstEasy-v0",
}
FIRST_SEED = 10**10
"""Past every seed that training draws."""


def play(env, choose, seed):
    """One episode's observations, actions, true tasks and return."""
    observation, info = env.reset(seed=seed)
    observations, actions, infos, total, ended = [observation], [], [info], 0.0, False
    while not ended:
        actions.append(choose(observations[-1]))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        observations.append(observation)
        infos.append(info)
        total += reward
        ended = terminated or truncated
    return observations, actions, [info.get("task", observations[0]) for info in infos], total


def task_accuracy(agent, env, steps=20_000):
    env.action_space.seed(FIRST_SEED)
    found, true = [], []
    while len(true) < steps:
        observations, actions, tasks, _ = play(
            env, lambda _: env.action_space.sample(), FIRST_SEED + len(true)
        )
        found += agent.tasks(observations, actions).tolist()
        true += tasks
    counts = contingency_matrix(true, found)
    return counts[linear_sum_assignment(counts, maximize=True)].sum() / len(true)


def played(agent, env, episodes=300):
    returns, switches = [], []
    for episode in range(episodes):
        agent.reset()
        _, _, tasks, total = play(env, agent.act, FIRST_SEED + episode)
        returns.append(total)
        switches.append(np.not_equal(tasks[1:], tasks[:-1]).sum())
    return {"return": np.mean(returns), "true switches": np.mean(switches)}


def measure(name, seed, trainer, policy, out):
    if name in REGISTERED:
        env, scored = REGISTERED[name], gym.make(REGISTERED[name])
    else:
        env, scored = getattr(zoo, name), getattr(zoo, name)()
    expert = {"repeat_first": first_card, "grid": None, "sparse": None}.get(
        name, "wayfold.envs.experts:numbering"
    )
    started = time.perf_counter()
    run = wayfold.train(env, expert, trainer=trainer, policy=policy, seed=seed, out=out)
    row = {"seconds": time.perf_counter() - started}
    agent = wayfold.load(run)
    row["accuracy"] = task_accuracy(agent, scored)
    if name in ("grid", "sparse", "workshop", "courier"):
        longer = gym.make(env, max_episode_steps=10 * run["max_episode_steps"])
        row["accuracy at 10x"] = task_accuracy(agent, longer)
    if agent.policy:
        row |= played(agent, scored) | {"steps": run["policy_steps"]}
        if run["optimum"]:
            row["share"] = row["return"] / run["optimum"]
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help=f"{', '.join(REGISTERED)}, or a factory in zoo.py")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trainer", default="match")
    parser.add_argument("--policy", default="dqn")
    arguments = parser.parse_args()
    with ray_running(), tempfile.TemporaryDirectory() as folder:
        for name in arguments.names:
            rows = [
                measure(
                    name, seed, arguments.trainer, arguments.policy, Path(folder, name, str(seed))
                )
                for seed in range(arguments.seeds)
            ]
            print_figures(f"{name} {arguments.trainer}", rows)

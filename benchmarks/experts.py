"""Experts as they really are, with default settings. Saved agents are scored from outside.

python benchmarks/experts.py partial merging mistaken random together --seeds 10
"""

import math
from functools import partial

import gymnasium as gym
import numpy as np
from office import is_exact
from tabling import Tally, over_seeds

import wayfold
from rewards import played, task_accuracy
from wayfold.envs.grid import reference_distance

GRID, TASKS = "wayfold/Grid-v0", 5
COURIER = "wayfold/Courier-v0"
PERFECT = "wayfold.envs.experts:numbering"
TARGETS = [(1, 1), (8, 8), (1, 8), (8, 1), (4, 4), (6, 2), (1, 8), (7, 5)]
LARGE = {"size": 10, "targets": TARGETS, "floats": True, "max_episode_steps": 200}
JITTERED = {"jitter": 0.1, "distractors": 6}


def flawed(seed, name, sees=range(TASKS), merges=None, wrong=0.0):
    """With probability `wrong`, a step gets one of the other tasks."""
    rng = np.random.default_rng([seed, *name.encode()])

    def judge(episode):
        tasks = np.array([info["task"] for info in episode.infos])
        others = (tasks + rng.integers(1, TASKS, len(tasks))) % TASKS
        tasks = np.where(rng.random(len(tasks)) < wrong, others, tasks)
        return [(merges or {}).get(task, task) if task in sees else None for task in tasks.tolist()]

    return wayfold.Expert.from_task(judge, name=name)


RANDOM = {"wrong": 1 - 1 / TASKS}
PANELS = {
    "partial": [{"sees": (0, 1)}, {"sees": (1, 2)}, {"sees": (2, 3)}, {"sees": (3, 4)}],
    "merging": [{"merges": {1: 0}}, {"merges": {2: 1, 4: 3}}, {"merges": {3: 2, 4: 0}}],
    "mistaken": [{"wrong": 0.1}],
    "random": [{}, {}, {}, RANDOM],
    "together": [
        {"sees": (0, 1, 2), "wrong": 0.1},
        {"sees": (2, 3, 4), "wrong": 0.1},
        {"merges": {1: 0, 4: 3}, "wrong": 0.1},
        RANDOM,
    ],
}


def panel(name, seed):
    flaws = enumerate(PANELS[name])
    return [flawed(seed, "random" if one is RANDOM else str(at), **one) for at, one in flaws]


def accuracy(run, env=GRID):
    return task_accuracy(wayfold.load(run), gym.make(env))


def imperfect(name, seed, folder):
    run = wayfold.train(GRID, panel(name, seed), policy="none", seed=seed, out=folder)
    named = ["random"] * (RANDOM in PANELS[name])
    return {"accuracy": accuracy(run), "discounted rightly": run["discounted"] == named}


def reward_only(seed, folder):
    row = {}
    for name, pay in {"dense": lambda gap: math.exp(-gap), "sparse": lambda gap: gap == 0}.items():
        calls = Tally(folder / f"{name}.calls")
        reward = calls.counting(lambda seen, pay=pay: pay(reference_distance(seen)))
        expert = wayfold.Expert.from_reward(reward)
        run = wayfold.train(GRID, expert, policy="none", seed=seed, out=folder / name)
        row |= {f"{name}: calls": calls.total, f"{name}: tasks": run["tasks"]}
        row[f"{name}: accuracy"] = accuracy(run)
    return row


def trained(name, options, policy, seed, folder):
    make = partial(gym.make, f"wayfold/{name}-v0", **options)
    run = wayfold.train(make, PERFECT, policy=policy, seed=seed, out=folder)
    agent, longer = wayfold.load(run), make(max_episode_steps=10 * run["max_episode_steps"])
    row = {"accuracy": task_accuracy(agent, make()), "at 10x": task_accuracy(agent, longer)}
    if agent.policy:
        row |= {
            "share": played(agent, make())["return"] / run["optimum"],
            "steps": run["policy_steps"],
        }
    return row


def offline(seed, folder):
    def from_batches(env, expert, name):
        batches = wayfold.judge(env, expert, seed=seed, out=folder / f"{name}-batches")
        return wayfold.train(env, batches, policy="none", seed=seed, out=folder / name)

    row = {"grid: accuracy": accuracy(from_batches(GRID, "wayfold.envs.experts:dense", "grid"))}
    for task in (3, 4):
        env, expert = f"wayfold/Office{task}-v0", f"wayfold.envs.experts:office{task}"
        live = wayfold.train(env, expert, policy="none", seed=seed, out=folder / f"live{task}")
        for way, run in {"live": live, "stored": from_batches(env, expert, str(task))}.items():
            row[f"task {task}, {way}: accuracy"] = accuracy(run, env)
            row[f"task {task}, {way}: exact"] = is_exact(wayfold.load(run), task)
    return row


def offline_partial(env, shares, seed, folder):
    experts = [flawed(seed, str(at), sees=share) for at, share in enumerate(shares)]
    folders = [
        wayfold.judge(env, one, steps=20_000, seed=seed, out=folder / one.name) for one in experts
    ]
    train = partial(wayfold.train, env, policy="none", seed=seed)
    alone = [accuracy(train(one, out=folder / f"run{one.name}"), env) for one in folders]
    return {"best alone": max(alone), "together": accuracy(train(folders, out=folder / "all"), env)}


if __name__ == "__main__":
    over_seeds(
        __doc__,
        {name: partial(imperfect, name) for name in PANELS}
        | {
            "reward_only": reward_only,
            "large": partial(trained, "SparseGrid", LARGE, "dqn"),
            "jittered": partial(trained, "SparseGrid", JITTERED, "dqn"),
            "arena": partial(trained, "Arena", {}, "none"),
            "slip_plan": partial(trained, "Grid", {"slip": 0.1}, "plan"),
            "slip_dqn": partial(trained, "Grid", {"slip": 0.1}, "dqn"),
            "offline": offline,
            "offline_grid": partial(offline_partial, GRID, [(0, 1), (1, 2), (2, 3), (3, 4)]),
            "offline_courier": partial(offline_partial, COURIER, [(0, 1), (2, 3), (4, 5), (6, 7)]),
        },
    )

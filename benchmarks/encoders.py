"""Learn an encoder in this process, without Ray, and score it on fresh random episodes.

python benchmarks/encoders.py em --seeds 0 1 2 3 4
"""

import argparse
import math
import time
from functools import partial

import gymnasium as gym
import numpy as np

from wayfold import Expert
from wayfold.algorithms.encoder.evaluation import batch_agreement
from wayfold.algorithms.encoder.options import LearnerOptions
from wayfold.algorithms.encoder.training import learn_encoder
from wayfold.envs.arena import DISCS, RADIUS
from wayfold.envs.experts import numbering
from wayfold.experts.worker import ExpertWorker

WIDE_TARGETS = [(20, 20), (24, 23), (19, 25)]
WIDE = {"size": 50, "targets": WIDE_TARGETS, "max_episode_steps": 500}


def reward_of_places(places, radius):
    """An expert with only a reward, for coming within `radius` of each of the places in turn."""

    def reward(seen):
        task, touched = 0, False
        for point in np.array(seen)[1:].tolist():
            touched = math.dist(point, places[task]) < radius
            task = (task + touched) % len(places)
        return touched

    return Expert.from_reward(reward)


PROBLEMS = {
    "em": ("Grid", {}, numbering, "em"),
    "triplet": ("Grid", {}, numbering, "triplet"),
    "reward_arena": ("Arena", {}, reward_of_places(DISCS.tolist(), RADIUS), "match"),
    "reward_wide": ("SparseGrid", WIDE, reward_of_places(WIDE_TARGETS, 0.5), "match"),
}


def measure(name, seed, options):
    env_name, env_options, expert, trainer = PROBLEMS[name]
    make = partial(gym.make, f"wayfold/{env_name}-v0", **env_options)
    env, rows, started = make(), [], time.process_time()
    worker = ExpertWorker.with_simulator(expert, env, np.random.default_rng(seed))
    encoder = learn_encoder(
        lambda steps, explore=True: {
            "expert": worker.judge(worker.collect(steps, explore=explore))
        },
        (env.observation_space, env.action_space),
        trainer,
        options,
        seed=seed,
        log_metrics=rows.append,
    )
    figures = {"processor seconds": round(time.process_time() - started)}
    figures |= {"rounds": sum("round" in row for row in rows), "tasks": encoder.task_count}
    if worker.machine:
        figures["calls"] = worker.machine.calls
    tester = ExpertWorker.with_simulator(numbering, make(), np.random.default_rng([seed, 1]))
    truth = tester.judge(tester.collect(20_000))
    scores = batch_agreement(encoder, truth)
    figures |= {"tasks tested": truth.group_count}
    return figures | {"accuracy": scores.accuracy, "balanced accuracy": scores.balanced}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--max-rounds", type=int, default=LearnerOptions().max_rounds)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        options = LearnerOptions(max_rounds=arguments.max_rounds)
        print(arguments.name, seed, measure(arguments.name, seed, options), flush=True)

"""How sweeps, chains and experts use an otherwise idle machine.

OMP_NUM_THREADS=1 python benchmarks/scaling.py chains experts --seeds 3
OMP_NUM_THREADS=1 python benchmarks/scaling.py sweep_grid sweep_workshop sweep_courier --seeds 3
"""

import time
from functools import partial

import gymnasium as gym
import ray
from phmm_speed import VISITS
from phmm_sweep import started_chain
from ray import cloudpickle
from tabling import over_seeds, timed

import wayfold
from rewards import task_accuracy
from wayfold.algorithms.encoder.options import LearnerOptions
from wayfold.algorithms.encoder.training import learn_encoder
from wayfold.algorithms.phmm.chains import Chains
from wayfold.distributed.chains import RayChainRunner
from wayfold.distributed.cluster import Cluster
from wayfold.distributed.expert_pool import start_expert_pool
from wayfold.envs.experts import numbering
from wayfold.envs.factory import EnvSource

GRID = "wayfold/Grid-v0"
SWEEPS = 300
EXPERTS = 32


def sweep(env, seed, folder):
    run = wayfold.sweep(env, seed=seed, out=folder)
    return {"accuracy": task_accuracy(wayfold.load(run), gym.make(env))}


def chains(seed, folder):
    """Copies of one chain, so that each does the same work."""
    corpus, chain, hyper = started_chain(VISITS, seed)
    stage = Chains(corpus, hyper, RayChainRunner(Cluster()))
    sample = partial(stage.sample, keep=(), on_task=lambda *_: None)
    sample([chain] * 2, 20)  # Both workers load their kernels.
    one, two = (count * SWEEPS / timed(sample, [chain] * count, SWEEPS)[0] for count in (1, 2))
    return {"sweeps/s of one": one, "of two": two, "ratio": two / one}


def experts(seed, folder):
    """Rates are per second of one process's CPU. Each expert sends as much as it would alone."""
    source, batches = EnvSource.of(GRID, {}), []
    env = source.make()
    spaces = env.observation_space, env.action_space

    def used_by_experts():
        clock = [actor.__ray_call__.remote(lambda _: time.process_time()) for actor in actors]
        return sum(ray.get(clock))

    def ask(steps):
        seconds, found = timed(panel.sample, steps, clock=time.process_time)
        receiving.append(seconds)
        batches.extend(found.values())
        return found

    with start_expert_pool(
        dict.fromkeys(map(str, range(EXPERTS)), numbering), source, [seed]
    ) as panel:
        actors, receiving = [client.actor for client in panel.clients.values()], []
        before = used_by_experts()
        learn = partial(learn_encoder, ask, spaces, "match", LearnerOptions(), seed=seed)
        learning, encoder = timed(learn, log_metrics=lambda _: None, clock=time.process_time)
        walking = used_by_experts() - before
    steps = sum(len(batch.groups) for batch in batches)
    whole, run = timed(wayfold.train, GRID, [numbering] * EXPERTS, policy="none", out=folder)
    return {
        "steps": steps,
        "bytes a step": len(cloudpickle.dumps(batches)) / steps,
        "an expert's steps/s": steps / walking,
        "the learner's steps/s": steps / learning,
        "receiving alone, steps/s": steps / sum(receiving),
        "accuracy": task_accuracy(wayfold.Agent(encoder, None), env),
        "train: seconds": whole,
        "train: experts": len(run["experts"]),
        "train: accuracy": task_accuracy(wayfold.load(run), env),
    }


if __name__ == "__main__":
    sweeps = {
        f"sweep_{name.lower()}": partial(sweep, f"wayfold/{name}-v0")
        for name in ("Grid", "Workshop", "Courier")
    }
    over_seeds(__doc__, {"chains": chains, "experts": experts} | sweeps)

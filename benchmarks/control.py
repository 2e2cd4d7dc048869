"""Pixels, continuous actions and a slow simulator, with default settings and one expert's judge.

python benchmarks/control.py pixels doorkey memory7 point_mass reacher mountain_car --seeds 3
python benchmarks/control.py point_mass_true_task point_mass_state --seeds 3
python benchmarks/control.py runners killed --seeds 1

It needs `pip install ".[benchmark]"`. Each saved agent is scored from outside, on fresh seeds.
"""

import json
import os
import resource
import subprocess
import time
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from step_log import StepLog, counts
from tabling import over_seeds, timed
from zoo import SLEEP_SECONDS

import wayfold
from wayfold.algorithms.control.options import SacOptions
from wayfold.distributed.policy_training import PolicyTraining
from wayfold.distributed.sac import Sac
from wayfold.envs.experts import numbering
from wayfold.envs.factory import EnvSource
from wayfold.rewards.compare import Arm, TrueTasks

FIRST_SEED, SCORED_EPISODES = 10**6, 50


class Staged(gym.Wrapper):
    """Puts in the info the task that `advance` gives from the last task and the environment."""

    def __init__(self, env, advance):
        super().__init__(env)
        self.advance = advance

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.task = self.advance(0, self.unwrapped)
        return observation, {**info, "task": self.task}

    def step(self, action):
        *results, info = self.env.step(action)
        self.task = self.advance(self.task, self.unwrapped)
        return *results, {**info, "task": self.task}


def doorkey():
    def advance(task, world):
        is_open = any(cell and cell.type == "door" and cell.is_open for cell in world.grid.grid)
        return 2 if is_open or task == 2 else int(world.carrying is not None)

    return Staged(gym.make("minigrid:MiniGrid-DoorKey-5x5-v0"), advance)


def memory(size):
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    def advance(task, world):
        """The task is the cue, from the moment that the agent has seen it."""
        where = 1, world.height // 2 - 1
        cue = world.grid.get(*where)
        seen = not task and cue and world.in_view(*where) and world.agent_sees(*where)
        return 1 + (cue.type == "key") if seen else task

    env = gym.make(f"minigrid:MiniGrid-MemoryS{size}-v0")
    return Staged(ImgObsWrapper(RGBImgPartialObsWrapper(env)), advance)


class ReacherTargets(gym.Wrapper):
    """MuJoCo's Reacher, whose fingertip earns 1 for each of three targets in turn, one twice."""

    TARGETS = np.array([(0, 0.15), (-0.13, -0.08), (0, 0.15), (0.13, -0.08)])

    def __init__(self):
        super().__init__(gym.make("Reacher-v5", max_episode_steps=150))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (8,), np.float64)

    def reset(self, **arguments):
        self.task = 0
        return self.shown(self.env.reset(**arguments)[0]), {"task": 0}

    def step(self, action):
        observation, _, terminated, truncated, _ = self.env.step(action)
        shown = self.shown(observation)
        touched = bool(np.hypot(*shown[-2:] - self.TARGETS[self.task]) < 0.05)
        self.task = (self.task + touched) % len(self.TARGETS)
        return shown, float(touched), terminated, truncated, {"task": self.task}

    def shown(self, observation):
        """The joints' angles and speeds and the fingertip, without Reacher's own target."""
        return np.r_[observation[:4], observation[6:8], observation[8:10] + observation[4:6]]


class TwoGoals(gym.Wrapper):
    """MountainCarContinuous, with 100 for the flag and then 100 for the top of the left hill."""

    def __init__(self):
        super().__init__(gym.make("MountainCarContinuous-v0"))

    def reset(self, **arguments):
        self.task = 0
        return self.env.reset(**arguments)[0], {"task": 0}

    def step(self, action):
        observation, _, _, truncated, _ = self.env.step(action)
        reached = bool(observation[0] <= -1.15 if self.task else observation[0] >= 0.45)
        self.task += reached
        reward = 100 * reached - 0.1 * float(action[0]) ** 2
        return observation, reward, self.task == 2, truncated, {"task": self.task}


PROBLEMS = {
    "pixels": partial(gym.make, "wayfold/PixelGrid-v0"),
    "doorkey": doorkey,
    "memory7": partial(memory, 7),
    "memory9": partial(memory, 9),
    "point_mass": partial(gym.make, "wayfold/PointMass-v0"),
    "reacher": ReacherTargets,
    "mountain_car": TwoGoals,
}


def score(agent, env):
    returns = []
    for seed in range(FIRST_SEED, FIRST_SEED + SCORED_EPISODES):
        (observation, _), ended = env.reset(seed=seed), False
        agent.reset()
        returns.append(0)
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
            returns[-1], ended = returns[-1] + reward, terminated or truncated
    return {"return": np.mean(returns), "rewarded": np.mean(np.greater(returns, 0))}


def measure(make, seed, folder, policy=None):
    counted = partial(StepLog, make, steps := folder / "steps")
    job = partial(wayfold.train, counted, numbering, policy=policy, seed=seed, out=folder / "run")
    seconds, run = timed(job)
    return score(wayfold.load(run), make()) | {
        "tasks": run.tasks,
        "accuracy": run.task_accuracy,
        "of the policy": run.policy_steps,
        **counts(steps),
        "seconds of train": seconds,
        "GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def arm(make, name, seed, folder):
    """SAC as in an arm of `compare`, until it stops by itself. The encoder only scales inputs."""
    config = {"learner": {"max_rounds": 1}}
    run = wayfold.train(make, numbering, policy="none", seed=seed, config=config, out=folder)
    encoder, source = wayfold.load(run).encoder, EnvSource.of(make, {})
    make_env = partial(Arm, source, encoder, name, TrueTasks(encoder.dimension), evaluating=False)
    outcome = PolicyTraining(Sac, make_env, SacOptions(), seed).run()
    return {"return": outcome.test.mean, "steps": outcome.steps}


def command(env, seed, out, runners, *flags):
    words = f"wayfold train --env {env} --expert wayfold.envs.experts:numbering --seed {seed}"
    words = [*words.split(), "--runners", str(runners), "--out", out, *flags]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(words, cwd=Path(__file__).parent, **quiet)


def finished(job, out):
    assert job.wait() == 0
    return json.loads((out / "result.json").read_text())["return"]


def runners(seed, folder):
    figures = {}
    for count in 8, 1:
        os.environ["STEPS"] = str(steps := folder / f"steps{count}")
        job = command("zoo:sleepy", seed, out := folder / f"run{count}", count)
        seconds, figures[f"return with {count}"] = timed(finished, job, out)
        figures[f"seconds with {count}"] = seconds
        figures[f"seconds asleep with {count}"] = SLEEP_SECONDS * steps.stat().st_size
        print(figures, flush=True)
    return figures | {"ratio": figures["seconds with 1"] / figures["seconds with 8"]}


def killed(seed, folder, env="wayfold/Workshop-v0"):
    """Kill a runner, or the whole job, at the policy's second checkpoint."""
    figures = {}
    for victim in "nothing", "a runner", "the job":
        job, times = command(env, seed, out := folder / victim, 2), set()
        while len(times) < 2:
            assert job.poll() is None
            times |= {file.stat().st_mtime for file in out.glob("checkpoints/policy.*")}
            time.sleep(0.05)
        children = psutil.Process(job.pid).children(recursive=True)
        if victim == "a runner":
            next(each for each in children if "ray::Runner" in "".join(each.cmdline())).kill()
        elif victim == "the job":
            job.kill()
            psutil.wait_procs(children, timeout=5)
            job = command(env, seed, out, 2, "--resume")
        figures[f"return after killing {victim}"] = finished(job, out)
    return figures


if __name__ == "__main__":
    measures = {name: partial(measure, make) for name, make in PROBLEMS.items()}
    measures |= {f"{name}_ppo": partial(measure, it, policy="ppo") for name, it in PROBLEMS.items()}
    for name, given in product(("point_mass", "reacher"), ("true_task", "state")):
        measures[f"{name}_{given}"] = partial(arm, PROBLEMS[name], given)
    over_seeds(__doc__, measures | {"runners": runners, "killed": killed})

"""Office World from reward functions alone: steps to an optimal plan, and to a DQN that solves it.

python benchmarks/office.py plan --seeds 10
python benchmarks/office.py dqn --seeds 10
"""

import os
from functools import partial

import gymnasium as gym
import numpy as np
from tabling import over_seeds

import wayfold
from wayfold.algorithms.control.atlas import Machine
from wayfold.algorithms.control.planning import best_actions
from wayfold.algorithms.control.settings import DqnSettings, PlanSettings
from wayfold.algorithms.control.survey import Survey
from wayfold.algorithms.experts.reward import Claim
from wayfold.distributed.policy_learning import PolicyLearning
from wayfold.envs import experts
from wayfold.envs.office import OBJECTS, TASKS

OPTIMAL_STEPS = {1: 15, 2: 29, 3: 29, 4: 30}
EXPERTS = {task: f"wayfold.envs.experts:office{task}" for task in TASKS}
DQN_STEPS = 100_000


class Counted(gym.Wrapper):
    """Adds a byte to a file at each step, in whichever process it runs."""

    def __init__(self, name, tally):
        super().__init__(gym.make(name))
        self.tally = os.open(tally, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def step(self, action):
        os.write(self.tally, b".")
        return self.env.step(action)

    def close(self):
        os.close(self.tally)


def is_optimal(act, task):
    env = gym.make(f"wayfold/Office{task}-v0")
    observation, _ = env.reset()
    for _ in range(OPTIMAL_STEPS[task]):
        observation, reward, *_ = env.step(act(observation))
    return reward == 1


def given_true_machines(seed):
    """The same survey and planner, but every switch is known from the start."""
    survey = Survey(
        gym.make("wayfold/Office-v0"), 1_000, PlanSettings(), np.random.default_rng(seed)
    )

    def machine(task):
        names = [OBJECTS.get(tuple(row)) for row in survey.atlas.rows] or [None]
        stages = enumerate([*TASKS[task], {}])
        table = [[leads.get(name, stage) + 1 for name in names] for stage, leads in stages]
        return Machine([[1] * len(names), *table], by_action=False)

    while survey.explore([machine(task) for task in TASKS]):
        pass
    for task in TASKS:
        pay = getattr(experts, f"office{task}").reward.pay
        paid = [
            pay(Claim(walk.episode.observations, walk.episode.actions, 0)) for walk in survey.walks
        ]
        table = machine(task).table
        actions = best_actions(
            survey.atlas, machine(task), np.concatenate(paid), 4, PlanSettings().gamma
        )
        states = [0]

        def act(observation, states=states, table=table, actions=actions):
            place = survey.atlas.place(np.float32(observation))
            states.append(table[states[-1]][place])
            return actions[states[-1], place]

        assert is_optimal(act, task)
    return survey.steps


def plan(seed, folder):
    row, optimal = {}, 0
    train = partial(wayfold.train, policy="plan", seed=seed)
    for task, expert in EXPERTS.items():
        tally = folder / f"tally{task}"
        run = train(
            partial(Counted, f"wayfold/Office{task}-v0", tally), expert, out=folder / str(task)
        )
        row[f"task {task}: survey"] = run["policy_steps"]
        row[f"task {task}: whole command"] = tally.stat().st_size
        optimal += is_optimal(wayfold.load(run).act, task)

    first, *others = TASKS
    shared = partial(train, "wayfold/Office-v0")
    runs = {first: shared([*EXPERTS.values()], reward_of=EXPERTS[first], out=folder / "all")}
    for task in others:
        runs[task] = shared(encoder=runs[first], reward_of=EXPERTS[task], out=folder / f"all{task}")
    optimal += sum(is_optimal(wayfold.load(run).act, task) for task, run in runs.items())
    row["all four"] = sum(run["policy_steps"] for run in runs.values())
    row["given the true machines"] = given_true_machines(seed)
    return row | {
        "ratio": row["all four"] / row["given the true machines"],
        "optimal of 8": optimal,
    }


class Solved(Exception):
    pass


def dqn(seed, folder, counterfactuals=True):
    """The training of `wayfold train`, stopped at the first evaluation that solves the task."""
    make = partial(Counted, "wayfold/Office3-v0", folder / "tally")
    run = wayfold.train(make, EXPERTS[3], policy="none", seed=seed, out=folder / "encoder")
    encoder = wayfold.load(run).encoder

    def stop_if_solved(steps, mean):
        if mean == 1:
            raise Solved(steps)

    learning = PolicyLearning(
        lambda: wayfold.TaskAwareObservation(gym.make("wayfold/Office3-v0"), encoder, binned=True),
        DqnSettings(max_steps=DQN_STEPS),
        seed,
        task_columns=encoder.dimension * counterfactuals,
    )
    try:
        learning.run(stop_if_solved)
        steps = np.inf
    except Solved as solved:
        (steps,) = solved.args
    return {"expert's steps": (folder / "tally").stat().st_size, "DQN's steps": steps}


if __name__ == "__main__":
    over_seeds(
        __doc__, {"plan": plan, "dqn": dqn, "dqn_plain": partial(dqn, counterfactuals=False)}
    )

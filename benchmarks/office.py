"""Office World from reward functions alone: steps to an optimal plan, and to a DQN that solves it.

python benchmarks/office.py plan --seeds 10
python benchmarks/office.py dqn dqn_plain --seeds 10
"""

import json
from functools import partial

import gymnasium as gym
import numpy as np
from tabling import Tally, over_seeds

import wayfold
from rewards import played
from wayfold.algorithms.automata.task_machine import TaskMachine
from wayfold.algorithms.control.options import PlanOptions
from wayfold.algorithms.control.systematic_exploration import SystematicExplorer
from wayfold.algorithms.control.tabular_model import TabularModel
from wayfold.envs import experts
from wayfold.envs.office import OBJECTS, START, TASKS, office_reward
from wayfold.experts.reward import RewardQuery

OPTIMAL_STEPS = {1: 15, 2: 29, 3: 29, 4: 30}
EXPERTS = {task: f"wayfold.envs.experts:office{task}" for task in TASKS}
DQN_STEPS = 100_000


def counted(name, tally):
    return gym.wrappers.TransformReward(gym.make(name), tally.counting(float))


def is_exact(agent, task):
    """Whether its tasks match the true stages one to one, at every cell under every stage."""
    stages, env = [*TASKS[task], {}], gym.make(f"wayfold/Office{task}-v0").unwrapped
    paths, pairs = {(0, START): []}, set()
    for path in (queue := [*paths.values()]):
        for action in range(4):
            observations = [env.reset()[0]]
            for step in [*path, action]:
                observation, _, ended, _, info = env.step(step)
                observations.append(observation)
            pairs.add((info["task"], agent.tasks(observations)[-1]))
            if not ended and (node := (info["task"], tuple(observation))) not in paths:
                queue.append(paths.setdefault(node, [*path, action]))
    return len(pairs) == len(dict(pairs)) == len({found for _, found in pairs}) == len(stages)


def is_optimal(act, task):
    env = gym.make(f"wayfold/Office{task}-v0")
    observation, _ = env.reset()
    for _ in range(OPTIMAL_STEPS[task]):
        observation, reward, *_ = env.step(act(observation))
    return reward == 1


def given_true_machines(seed):
    """The same explorer and planner, but every switch is known from the start."""
    explorer = SystematicExplorer(
        gym.make("wayfold/Office-v0"), 1_000, PlanOptions(), np.random.default_rng(seed)
    )

    def machine(task):
        names = [OBJECTS.get(tuple(row)) for row in explorer.log.observations] or [None]
        stages = enumerate([*TASKS[task], {}])
        table = [[leads.get(name, stage) + 1 for name in names] for stage, leads in stages]
        return TaskMachine(np.array([[1] * len(names), *table]))

    while explorer.explore([machine(task) for task in TASKS]):
        pass
    for task in TASKS:
        pay = getattr(experts, f"office{task}").reward.answer
        rewards = [
            pay(RewardQuery(rollout.episode.observations, rollout.episode.actions, 0))
            for rollout in explorer.rollouts
        ]
        table = machine(task).table
        model = TabularModel(explorer.log, machine(task), np.concatenate(rewards), 4)
        actions = model.solve(PlanOptions().gamma).actions
        states = [0]

        def act(observation, states=states, table=table, actions=actions):
            observation_id = explorer.log.observation_id(np.float32(observation))
            states.append(table[states[-1]][observation_id])
            return actions[states[-1], observation_id]

        assert is_optimal(act, task)
    return explorer.steps


def plan(seed, folder):
    row, optimal = {}, 0
    train = partial(wayfold.train, policy="plan", seed=seed)
    for task in TASKS:
        steps, calls = Tally(folder / f"steps{task}"), Tally(folder / f"calls{task}")
        expert = wayfold.Expert.from_reward(calls.counting(partial(office_reward, task)))
        run = train(
            partial(counted, f"wayfold/Office{task}-v0", steps), expert, out=folder / str(task)
        )
        row[f"task {task}: survey"] = run["policy_steps"]
        row[f"task {task}: whole command"], row[f"task {task}: calls"] = steps.total, calls.total
        row[f"task {task}: exact"] = is_exact(wayfold.load(run), task)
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


def dqn(seed, folder, settings=None):
    config = {"dqn": {"max_steps": DQN_STEPS, **(settings or {})}}
    run = wayfold.train("wayfold/Office3-v0", EXPERTS[3], seed=seed, config=config, out=folder)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    solving = [row["steps"] for row in rows if row["stage"] == "policy" and row["return"] == 1]
    return {
        "survey": run["survey_steps"],
        "DQN's steps until solved": min(solving, default=np.inf),
        "return": played(wayfold.load(run), gym.make("wayfold/Office3-v0"), episodes=1)["return"],
    }


if __name__ == "__main__":
    # A short patience only ends the training sooner after it has solved the task.
    quick = partial(dqn, settings={"patience": 1})
    plain = partial(dqn, settings={"patience": 1, "counterfactuals": False})
    over_seeds(__doc__, {"plan": plan, "dqn": quick, "dqn_plain": plain})

import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.wrappers import TimeLimit, TransformReward

import wayfold
from wayfold.envs.experts import numbering
from wayfold.envs.grid import REFERENCE_TARGETS, ReferenceGrid

pytestmark = pytest.mark.usefixtures("local_ray")

OFFICE = {task: f"wayfold.envs.experts:office{task}" for task in (1, 2, 3, 4)}
QUICK = {"learner": {"held_out_steps": 3_000}}


def steps_to_finish(run, task):
    agent, env = wayfold.load(run), gym.make(f"wayfold/Office{task}-v0")
    observation, _ = env.reset()
    for step in range(1, 100):
        observation, reward, *_ = env.step(agent.act(observation))
        if reward:
            return step
    return None


@pytest.fixture(scope="module")
def office_run(local_ray, tmp_path_factory):
    experts, out = [OFFICE[1], OFFICE[3]], tmp_path_factory.mktemp("office")
    return wayfold.train("wayfold/Office-v0", experts, reward_of=OFFICE[1], policy="plan", out=out)


def test_each_expert_gets_a_block_and_one_of_them_pays(office_run):
    assert [(block["experts"], block["tasks"]) for block in office_run["blocks"]] == [
        ([OFFICE[1]], 3),
        ([OFFICE[3]], 5),
    ]
    assert steps_to_finish(office_run, 1) == 15
    assert (office_run["return"], office_run["optimum"]) == (1, None)


def test_a_new_client_adds_a_block_and_leaves_the_others(office_run, tmp_path):
    run = wayfold.train(
        "wayfold/Office-v0", encoder=office_run, reward_of=OFFICE[4], policy="plan", out=tmp_path
    )
    assert steps_to_finish(run, 4) == 30
    before, after = (wayfold.load(one).encoder.blocks for one in (office_run, run))
    assert len(after) == 3
    np.testing.assert_equal([*map(vars, after[:2])], [*map(vars, before)])
    assert run["recalled_steps"] == office_run["policy_steps"]
    assert run["policy_steps"] + office_run["policy_steps"] <= 5_000


@pytest.mark.slow
def test_walks_from_another_world_are_not_trusted(tmp_path):
    def train(width, name, **options):
        def corridor():
            env = TimeLimit(ReferenceGrid(size=(width, 1), targets=[(0, 0)]), 30)
            env.observation_space = gym.spaces.MultiDiscrete([6, 1])
            return env

        return wayfold.train(
            corridor, reward_of=shuttle(1), policy="plan", out=tmp_path / name, **options
        )

    first = train(6, "first")
    assert train(6, "same", encoder=first)["recalled_steps"] > 0
    assert train(4, "changed", encoder=first)["recalled_steps"] == 0


def test_one_block_is_exported_alone(office_run, tmp_path):
    exported = wayfold.export(office_run, OFFICE[3], out=tmp_path)
    walk = [(2, 1), (3, 6), (4, 4), (7, 4), (4, 4)]
    np.testing.assert_array_equal(
        wayfold.load(exported).embed(walk), wayfold.load(office_run).embed(walk)[:, 16:]
    )
    assert not any(b"office1" in file.read_bytes() for file in tmp_path.iterdir())
    (machine,) = json.loads((tmp_path / "machine.json").read_text())["blocks"]
    objects = {tuple(cell) for one in machine["switches"][1:] for cell in one["observations"]}
    assert objects == {(3, 6), (8, 2), (7, 4), (4, 4)}
    assert (tmp_path / "machine.dot").read_text().count("->") == len(machine["switches"]) == 6
    with pytest.raises(wayfold.WayfoldError, match=f"Choose from: {OFFICE[1]}"):
        wayfold.export(office_run, "nobody", out=tmp_path / "other")


def shuttle(wage):
    """Pays for reaching x = 3 and x = 0 in turn."""

    def reward(observations):
        goal = 3
        for x, _ in observations[1:-1]:
            goal = 3 - goal if x == goal else goal
        return wage * (observations[-1][0] == goal)

    return wayfold.Expert.from_reward(reward, name="shuttle")


def misleading_corridor():
    """Its own reward and tasks are about another cell."""
    grid = ReferenceGrid(size=(5, 1), targets=[(4, 0), (2, 0)], reward="sparse")
    return TransformReward(TimeLimit(grid, 30), lambda paid: 1e6 * paid)


@pytest.mark.slow
def test_dqn_earns_the_experts_reward_which_the_encoder_never_sees(tmp_path):
    def train(wage, **options):
        out = tmp_path / str(wage)
        return wayfold.train(
            misleading_corridor, numbering, reward_of=shuttle(wage), out=out, **options
        )

    run = train(7.25, config=QUICK | {"dqn": {"max_steps": 8_192, "width": 32, "batch_size": 128}})
    agent, env = wayfold.load(run), misleading_corridor()
    observations = [env.reset(seed=0)[0]]
    for _ in range(30):
        observations.append(env.step(agent.act(observations[-1]))[0])
    assert sum(shuttle(1).reward(observations[:end], []) for end in range(2, 32)) >= 10
    assert 10 <= run["return"] / 7.25 <= 11
    assert run["counterfactuals"]
    encoders = (
        one.path / "encoder.safetensors" for one in (run, train(1, policy="none", config=QUICK))
    )
    assert len({path.read_bytes() for path in encoders}) == 1


@pytest.mark.slow
def test_a_random_expert_is_named_and_a_mistaken_one_is_not(tmp_path):
    def erring(name, share):
        rng = np.random.default_rng(0)
        return wayfold.Expert.from_task(
            lambda e: [rng.integers(5) if rng.random() < share else i["task"] for i in e.infos],
            name=name,
        )

    experts = [erring("<i>dice</i>", 1), erring("sloppy", 0.125)]
    run = wayfold.train(expert=experts, policy="none", config=QUICK, out=tmp_path)
    assert [one["verdict"] for one in run["experts"]] == ["discounted", "makes mistakes"]
    assert (run["discounted"], run["separated"], run["tasks"]) == (["<i>dice</i>"], True, 5)
    assert "&lt;i&gt;dice&lt;/i&gt; was discounted" in run.report.read_text()
    assert len(set(wayfold.load(run).tasks([(0, 0), *REFERENCE_TARGETS]))) == 5


def test_batches_are_judged_without_ray_and_add_up(tmp_path):
    folder = tmp_path / "batches"
    program = (
        "import sys; from wayfold.cli.commands import app;"
        "app(sys.argv[1:], standalone_mode=False); print({'ray', 'torch'} & set(sys.modules))"
    )
    judge = "judge", "--expert", "wayfold.envs.experts:sparse", "--steps", "6000", "--out", folder
    assert subprocess.check_output([sys.executable, "-c", program, *judge]) == b"set()\n"
    run = wayfold.train(expert=folder, policy="plan", out=tmp_path / "run")
    assert (run["task_accuracy"], run["tasks"]) == (1, 5)
    assert run["share_of_optimum"] > 0.99

    wayfold.judge(None, "wayfold.envs.experts:sparse", explore_from=run, steps=1, out=folder)
    _, guided = sorted(folder.iterdir())
    # The policy completes some 35 tasks in an episode, and a random walk about two.
    assert np.count_nonzero(np.diff(pq.read_table(guided)["group"][:101])) > 30
    with pytest.raises(wayfold.WayfoldError, match="`encoder=RUN` `reward_of='module:name'`"):
        wayfold.train(reward_of=folder, out=tmp_path / "refused")
    with pytest.raises(wayfold.WayfoldError, match="not in this environment's"):
        wayfold.train(misleading_corridor, folder, out=tmp_path / "refused")


@pytest.mark.slow
def test_a_folder_that_tests_nothing_is_sent_back_to_its_expert(tmp_path):
    idle = wayfold.Expert.from_task(lambda episode: [0] * len(episode.observations))
    folder = wayfold.judge(None, idle, steps=1_000, out=tmp_path / "batches")
    run = wayfold.train(expert=[numbering, folder], policy="none", config=QUICK, out=tmp_path / "a")
    (warning,) = run["warnings"]
    assert "another wayfold judge" in warning
    assert "held_out_steps" not in warning


def test_a_batch_from_a_small_world_shows_the_last_task_everywhere(tmp_path):
    """Random walks of this length do not get as far as the patrol's last leg."""
    folder = wayfold.judge("wayfold/Office4-v0", OFFICE[4], steps=8_000, out=tmp_path)
    places = {}
    for row in pq.read_table(*folder.iterdir()).to_pylist():
        places.setdefault(row["group"], set()).add(tuple(row["observation"]))
    # Of 108 cells, six hold a decoration and one ends the leg.
    assert [len(cells) >= 101 for cells in places.values()].count(True) == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"reward_of": numbering}, "holds no reward"),
        ({"env": "wayfold/Arena-v0", "policy": "plan"}, "needs discrete ones"),
        ({"expert": "no-such-folder"}, "is no folder of batches"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_folder(tmp_path, arguments, cause):
    with pytest.raises(wayfold.WayfoldError, match=cause):
        wayfold.train(out=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_a_plan_stored_in_format_1_still_plays_and_serves_a_new_client(repository, tmp_path):
    """Never regenerate this run: it stands for those that users keep."""
    stored = repository / "tests" / "storage" / "plan_format_1"
    assert steps_to_finish(stored, 1) == 15
    run = wayfold.train(
        "wayfold/Office-v0", encoder=stored, reward_of=OFFICE[1], policy="plan", out=tmp_path
    )
    assert run["recalled_steps"] > 0
    assert (tmp_path / "machine.json").read_text() == (stored / "machine.json").read_text()

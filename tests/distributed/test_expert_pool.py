import os
import pickle
import socket
import sys
from dataclasses import fields

import numpy as np
import pytest
import ray
from gymnasium.wrappers import TransformReward

from wayfold import Expert, WayfoldError
from wayfold.algorithms.episodes import Rollout
from wayfold.distributed.expert_pool import start_expert_pool
from wayfold.envs.experts import numbering
from wayfold.envs.factory import EnvSource
from wayfold.envs.grid import ReferenceGrid
from wayfold.experts.client import HasReward, JudgeRollouts, StoredExpert

pytestmark = pytest.mark.usefixtures("local_ray")

GRID = EnvSource.of("wayfold/Grid-v0", {})
SECRET_EXPERT = """
import sys, wayfold
def judge(episode):
    assert "torch" not in sys.modules
    return [f"SECRET-{4 - info['task']}" for info in episode.infos]
expert = wayfold.Expert.from_task(judge)
"""


@pytest.fixture
def messages(monkeypatch):
    """Everything that reaches the learner's process from a real actor."""
    received, get = [], ray.get

    def listen(reference):
        received.append(get(reference))
        return received[-1]

    monkeypatch.setattr(ray, "get", listen)
    return received


def test_no_message_holds_a_reward_or_a_label(messages, tmp_path, monkeypatch):
    (tmp_path / "secret_expert.py").write_text(SECRET_EXPERT)
    monkeypatch.syspath_prepend(tmp_path)

    def conversation(expert, reward):
        source = EnvSource.of(lambda: TransformReward(ReferenceGrid(), reward), {}, 100)
        messages.clear()
        with start_expert_pool({"alice": expert}, source, [0]) as pool:
            for explore in (True, True, False):
                pool.sample(2_000, explore=explore)
        return list(messages)

    secret = conversation("secret_expert:expert", lambda reward: reward * 1234.5)
    assert "secret_expert" not in sys.modules
    (host, _), *batches = secret
    assert (host, len(batches)) == (socket.gethostname(), 3)
    for batch in batches:
        assert list(vars(batch)) == ["observations", "actions", "groups", "lengths"]
        for field in fields(batch)[:3]:
            assert set(getattr(batch, field.name).ravel()) <= set(range(5))
    assert b"SECRET" not in pickle.dumps(secret)
    # Other labels and other rewards change no byte, so no batch can encode either.
    assert pickle.dumps(conversation(numbering, lambda reward: 0)[1:]) == pickle.dumps(batches)


def test_group_numbers_mean_nothing_across_batches():
    with start_expert_pool({"alice": numbering}, GRID, [0]) as pool:
        batches = [pool.sample(1, explore=False)["alice"] for _ in range(60)]
    first_task = np.array([batch.groups[0] for batch in batches if batch.group_count == 5])
    assert set(first_task) == set(range(5))
    assert np.mean(first_task[1:] == first_task[:-1]) < 0.4


def test_more_experts_than_cores_walk_on_their_own():
    experts = dict.fromkeys(map(str, range(int(ray.cluster_resources()["CPU"]) + 1)), numbering)
    with start_expert_pool(experts, GRID, [0]) as pool:
        episodes = {batch.observations.tobytes() for batch in pool.sample(1).values()}
        actor = pool.clients["0"].actor
    assert len(episodes) == len(experts)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(actor.answer.remote(HasReward()))


def test_an_expert_is_placed_by_a_resource():
    node = "node:__internal_head__"
    with start_expert_pool({"alice": f"wayfold.envs.experts:naming@{node}"}, GRID, [0]) as pool:
        held = ray.get(
            pool.clients["alice"].actor.__ray_call__.remote(
                lambda _: ray.get_runtime_context().get_assigned_resources()
            )
        )
    assert held.keys() - {"memory"} == {node}


@pytest.mark.parametrize(
    ("expert", "cause"),
    [
        (Expert.from_task(lambda episode: episode.rewards), "Its judge raised AttributeError"),
        (Expert.from_task(lambda episode: os._exit(1)), "its process ended"),
        ("no_such_module:expert", "Importing it raised ModuleNotFoundError"),
        ("json:loads", "loads in json is a function"),
        ("json:loads@vault", "no node has the Ray resource vault"),
    ],
)
def test_a_failing_expert_is_named(expert, cause):
    with (
        pytest.raises(WayfoldError, match=f"^Expert bob: {cause}"),
        start_expert_pool({"bob": expert}, GRID, [0]) as pool,
    ):
        pool.sample(1)


def test_an_expert_is_not_restarted_on_changed_code(tmp_path, monkeypatch):
    (tmp_path / "edited_expert.py").write_text(SECRET_EXPERT)
    monkeypatch.syspath_prepend(tmp_path)
    with start_expert_pool({"alice": "edited_expert:expert"}, GRID, [0]) as pool:
        (tmp_path / "edited_expert.py").write_text(SECRET_EXPERT.replace("4 -", "40 *"))
        ray.kill(pool.clients["alice"].actor)
        with pytest.raises(WayfoldError, match="its code has changed"):
            [pool.sample(1) for _ in range(20)]


def test_a_restarted_expert_still_holds_the_rollouts_that_it_was_sent():
    with GRID.make() as env:
        first, second = Rollout.begin(env, 0), Rollout.begin(env, 1)
        first.step(env, 0)
        second.step(env, 0)
    with start_expert_pool({"alice": numbering}, GRID, [0]) as pool:
        pool.ask(JudgeRollouts([first], append=True))
        ray.kill(pool.clients["alice"].actor)
        assert pool.ask(JudgeRollouts([second], append=True))["alice"].lengths.tolist() == [2, 2]


def test_a_stored_expert_answers_only_what_it_can():
    with start_expert_pool({"alice": numbering}, GRID, [0]) as pool:
        batch = pool.sample(1)["alice"]
    with start_expert_pool({"folder": StoredExpert([batch])}, GRID, [0]) as pool:
        assert (pool.live, pool.sample(1), pool.ask(HasReward())) == ([], {}, {})
        ((_, training),) = pool.stored_batches()
        held_out = pool.sample(1, explore=False)["folder"]
    assert (len(training.lengths), len(held_out.lengths)) == (14, 2)

import pytest
from gymnasium.wrappers import TimeLimit

import wayfold
from wayfold.envs.grid import ReferenceGrid

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.mark.slow
def test_knowing_the_task_beats_the_state_alone(tmp_path):
    def corridor():
        return TimeLimit(ReferenceGrid(size=(5, 1), targets=[(0, 0), (4, 0)], reward="sparse"), 30)

    config = {"compare": {"seeds": 1, "steps": 8_192}, "dqn": {"width": 32, "batch_size": 128}}
    run = wayfold.compare(corridor, config=config, out=tmp_path)
    returns = {name: arm["return"] for name, arm in run["arms"].items()}
    assert returns["embedding"] == pytest.approx(returns["true_task"], rel=0.02)
    assert returns["embedding"] >= 0.95 * run["optimum"]
    assert returns["state"] <= 1 < returns["recurrent"]
    assert all(arm["task_switches"] == arm["return"] for arm in run["arms"].values())
    assert wayfold.load(run).policy is not None


@pytest.mark.slow
def test_the_true_task_arm_is_skipped_without_a_true_task(tmp_path, repository, monkeypatch):
    monkeypatch.syspath_prepend(repository / "examples")
    config = {"compare": {"seeds": 2}, "dqn": {"max_steps": 512, "test_episodes": 4}}
    run = wayfold.compare("key_door:KeyDoor", "key_door_expert:expert", config=config, out=tmp_path)
    assert list(run["arms"]) == ["state", "embedding", "recurrent"]
    assert (run["policy_steps"], len(run["arms"]["state"]["returns"])) == (512, 2)
    assert "true-task arm is skipped" in run.report.read_text()

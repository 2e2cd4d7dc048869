from types import SimpleNamespace

import pytest

from wayfold.core.pages import render
from wayfold.rewards import encoding
from wayfold.rewards.encoding import PARTLY_EXPLAINED_REWARD, UNEXPLAINED_REWARD, TrainedEncoder
from wayfold.rewards.results import TrainResult


@pytest.mark.parametrize(
    ("findings", "warnings"),
    [
        (["memory"], ["with"]),
        (["no memory"], ["without"]),
        (["unexplained"], ["without", UNEXPLAINED_REWARD]),
        (["partial memory"], ["with", PARTLY_EXPLAINED_REWARD]),
        (["partial memory", "memory"], ["with"]),
    ],
)
def test_unexplained_rewards_are_a_warning_unless_an_expert_knows_better(
    findings, warnings, monkeypatch
):
    with_memory, without = (TrainedEncoder(None, [], [], None, [it]) for it in ("with", "without"))
    monkeypatch.setattr(encoding, "_encoder_without_memory", lambda *_: without)
    problem = SimpleNamespace(reused=None, experts=SimpleNamespace(stored={}))
    pool = SimpleNamespace(ask=lambda _: dict(enumerate(findings)))
    trained = encoding.learn_any_memory(problem, None, pool, lambda: with_memory)
    assert (trained.warnings, trained.unexplained_rewards) == (warnings, len(warnings) > 1)


@pytest.mark.parametrize("needs_memory", [False, True])
@pytest.mark.parametrize("unexplained", [False, True])
def test_the_headline_is_green_only_if_every_reward_is_explained(needs_memory, unexplained):
    result = TrainResult.model_construct(
        needs_memory=needs_memory,
        unexplained_rewards=unexplained,
        separated=True,
        task_accuracy=1.0,
        max_episode_steps=10,
        env="mine",
        seed=0,
        trainer="match",
        uses_actions=False,
        experts=[],
    )
    plots = dict.fromkeys(["episode", "switch_frames", "embeddings", "encoder_curves"])
    page = render("wayfold.rewards", "train.html", {"run": result, "machines": [], **plots})
    assert ('class="good"' in page) != unexplained
    assert ("is needed" in page) == (not needs_memory and not unexplained)

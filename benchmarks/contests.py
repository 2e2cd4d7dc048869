"""The problems on which wayfold meets its peers, and the expert that wayfold gets for each."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import zoo
from step_log import StepLog

import wayfold

first_card = wayfold.Expert.from_task(
    lambda episode: [episode.observations[0]] * len(episode.observations)
)


@wayfold.Expert.from_task
def last_cards(episode):
    cards = tuple(episode.observations)
    return [cards[max(0, step - 3) : step + 1] for step in range(len(cards))]


class Contest(NamedTuple):
    title: str
    make: Callable[[], gym.Env]
    expert: str | None
    """With none, wayfold has only the rewards, as the peers do."""
    optimum: float
    target: float = 0.95
    """The share of the optimum to reach."""
    peer_steps: int = 100_000
    """A peer's budget."""
    searched_on: str | None = None
    """An easier contest, whose best settings the peers take."""
    frames: int | None = None
    """How many frames the stacking peer is told that it needs."""


def registered(name):
    return partial(gym.make, name)


def popgym(game, level, **more):
    return Contest(game + level, registered(f"{POPGYM}{game}{level}-v0"), None, 1, **more)


OURS, POPGYM = "wayfold.envs.experts:", "popgym.envs:popgym-"
CONTESTS = {
    "grid": Contest(
        "Dense grid", registered("wayfold/Grid-v0"), OURS + "dense", 53.5, 0.98, 300_000
    ),
    "sparse": Contest("Sparse grid", registered("wayfold/SparseGrid-v0"), OURS + "sparse", 35.32),
    "large": Contest("Sparse 10x10 grid", zoo.large, OURS + "numbering", 22.38, peer_steps=250_000),
    "office": Contest("Office World, task 3", zoo.office, OURS + "office3", 1, peer_steps=500_000),
    "first": Contest(
        "RepeatFirstEasy",
        registered(POPGYM + "RepeatFirstEasy-v0"),
        "contests:first_card",
        1,
        peer_steps=400_000,
    ),
    "previous": Contest(
        "RepeatPreviousEasy", registered(POPGYM + "RepeatPreviousEasy-v0"), "contests:last_cards", 1
    ),
    "first_medium": popgym("RepeatFirst", "Medium", searched_on="first"),
    "first_hard": popgym("RepeatFirst", "Hard", searched_on="first"),
    "previous_medium": popgym("RepeatPrevious", "Medium", searched_on="previous", frames=32),
    "previous_hard": popgym("RepeatPrevious", "Hard", searched_on="previous", frames=64),
    "count": popgym("CountRecall", "Easy"),
    "count_medium": popgym("CountRecall", "Medium", searched_on="count"),
    "count_hard": popgym("CountRecall", "Hard", searched_on="count"),
    "autoencode": popgym("Autoencode", "Easy"),
    "autoencode_medium": popgym("Autoencode", "Medium", searched_on="autoencode"),
    "autoencode_hard": popgym("Autoencode", "Hard", searched_on="autoencode"),
}


def counted():
    """The contest that CONTEST names, with its steps logged in the file STEPS."""
    return StepLog(CONTESTS[os.environ["CONTEST"]].make, Path(os.environ["STEPS"]))

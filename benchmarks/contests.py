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
    expert: str
    optimum: float
    target: float = 0.95
    """The share of the optimum to reach."""
    peer_steps: int = 100_000
    """A peer's budget."""


def registered(name):
    return partial(gym.make, name)


OURS, POPGYM = "wayfold.envs.experts:", "popgym.envs:popgym-"
CONTESTS = {
    "grid": Contest(
        "Dense grid", registered("wayfold/Grid-v0"), OURS + "dense", 53.5, 0.98, 300_000
    ),
    "sparse": Contest("Sparse grid", registered("wayfold/SparseGrid-v0"), OURS + "sparse", 35.32),
    "large": Contest("Sparse 10x10 grid", zoo.large, OURS + "numbering", 22.38, peer_steps=250_000),
    "office": Contest("Office World, task 3", zoo.office, OURS + "office3", 1, peer_steps=500_000),
    "first": Contest(
        "RepeatFirst",
        registered(POPGYM + "RepeatFirstEasy-v0"),
        "contests:first_card",
        1,
        peer_steps=400_000,
    ),
    "previous": Contest(
        "RepeatPrevious", registered(POPGYM + "RepeatPreviousEasy-v0"), "contests:last_cards", 1
    ),
}


def counted():
    """The contest that CONTEST names, with its steps logged in the file STEPS."""
    return StepLog(CONTESTS[os.environ["CONTEST"]].make, Path(os.environ["STEPS"]))

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

from wayfold import Episode, Expert, WayfoldError
from wayfold.experts.expert import shuffled_groups

EPISODE = Episode([0, 1, 2], [0, 0], [{}, {}, {}])


def test_groups_keep_the_partition_and_pass_over_unjudged_steps():
    groups = shuffled_groups(["b", None, ("a", 1), "b", 0], np.random.default_rng(0))
    assert groups[1] == -1
    assert groups[0] == groups[3]
    assert sorted(groups[[0, 2, 4]]) == [0, 1, 2]


def test_every_numbering_is_equally_likely():
    rng = np.random.default_rng(0)
    counts = Counter(tuple(shuffled_groups("abc", rng)) for _ in range(1_200))
    assert len(counts) == 6
    assert chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize("answer", [np.array([4, 4, 5]), (4, 4, 5), iter([4, 4, 5])])
def test_a_judge_may_return_any_sequence(answer):
    assert Expert.from_task(lambda episode: answer).tasks(EPISODE) == [4, 4, 5]


@pytest.mark.parametrize(
    ("judge", "cause"),
    [
        (lambda episode: 1 / 0, r"raised ZeroDivisionError.*test_expert.py, line"),
        (lambda episode: episode.actions, "wrong length: 2 tasks for 3 observations"),
        (lambda episode: None, "returned a NoneType"),
        (lambda episode: [[0], [0], [1]], "unhashable"),
    ],
)
def test_a_faulty_judge_is_explained(judge, cause):
    with pytest.raises(WayfoldError, match=cause):
        Expert.from_task(judge).tasks(EPISODE)


@pytest.mark.parametrize(
    "missing",
    [float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT"), np.ma.masked],
)
def test_a_missing_value_leaves_a_step_unjudged(missing):
    expert = Expert.from_task(lambda episode: [missing, ("key", (missing,)), (np.True_, 0.0, None)])
    assert expert.tasks(EPISODE) == [None, None, (True, 0.0, None)]


def test_a_judge_that_names_a_task_per_step_is_refused():
    with pytest.raises(WayfoldError, match="2,000 tasks"):
        shuffled_groups(range(2_000), np.random.default_rng(0))

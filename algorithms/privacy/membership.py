"""Scoring a membership attack, which guesses whether a person's tracks were in the data.

An attack gives each person a score, and guesses "yes" for the high ones. If it could be right far
more often than wrong, no small epsilon can hold. That makes it a test of a privacy guarantee.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import beta, mannwhitneyu

CONFIDENCE = 0.95
FALSE_ALARMS = (0.0, 0.01, 0.05, 0.2)  # the shares of outsiders at which the attack is tried


class AttackPower(NamedTuple):
    """How well some scores tell members from outsiders. The names are keys in `result.json`."""

    auc: float  # how often a member's score is above an outsider's. Guessing gives 0.5.
    leaks: bool  # whether that is more than chance explains
    found: float  # the share of the members above all but 5% of the outsiders
    epsilon_at_least: float  # with probability `CONFIDENCE`


def attack_power(members: NDArray, outsiders: NDArray, delta: float = 0) -> AttackPower:
    """Score an attack. The bound on epsilon takes the scores for independent trials."""
    test = mannwhitneyu(members, outsiders, alternative="greater")
    found = np.mean(members > np.quantile(outsiders, 0.95, method="higher"))
    bound = max(0, _log_ratio(members, outsiders, delta), _log_ratio(-outsiders, -members, delta))
    auc = test.statistic / (len(members) * len(outsiders))
    return AttackPower(float(auc), bool(test.pvalue < 0.01), float(found), float(bound))


def _log_ratio(high: NDArray, low: NDArray, delta: float) -> float:
    """Return a lower bound on the largest log((true positive rate - delta) / false positive rate).

    Both rates get Clopper-Pearson bounds, which share the allowed error with all the others tried.
    """
    alarms = (np.array(FALSE_ALARMS) * len(low)).astype(int)
    hits = (high > np.sort(low)[::-1][alarms, None]).sum(axis=1)
    error = (1 - CONFIDENCE) / (4 * len(alarms))
    true_rates = np.where(hits, beta.ppf(error, hits.clip(min=1), len(high) - hits + 1), 0)
    false_rates = beta.isf(error, alarms + 1, len(low) - alarms)
    return float(np.log(np.maximum(true_rates - delta, 1e-300) / false_rates).max())

"""Describing a movement pattern in plain words, from its mean features and its way out."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..algorithms.phmm.patterns import (
    GOES_ON,
    MANNER_FEATURES,
    SETTING_FEATURES,
    is_from_summarise,
)
from ..tracks.geometry.cells import Grid
from ..tracks.visit_spec import VisitSpec

COMPASS = ("east", "north-east", "north", "north-west", "west", "south-west", "south", "south-east")
LEVELS = ("very low", "low", "usual", "high", "very high")
WAYS = ("goes on", "turns", "goes back", "ends the track")
MIN_WAY_SHARE = 0.6  # of a pattern's visits, for its way out to be named
_KNOWN_FEATURES = MANNER_FEATURES | SETTING_FEATURES


def describe_patterns(
    means: NDArray, ways: NDArray, features: NDArray, names: Sequence[str], spec: VisitSpec | None
) -> list[str]:
    """Describe each pattern, by its (Q, D) `means` and the (Q, 4) shares of its `ways` out.

    `features` (N, D) holds every visit's. The features that `summarise` makes have words of their
    own. Of any others, the three that are furthest from their overall means are called high or low.
    """
    side = spec.places.side if spec and isinstance(spec.places, Grid) else None
    columns = dict(zip(names, features.T, strict=True))
    dwell_quantiles = np.quantile(columns.get("log_dwell", 0.0), [0.25, 0.6, 0.85])
    z_scores = (means - features.mean(axis=0)) / features.std(axis=0).clip(min=1e-12)
    has_own_features, descriptions = not is_from_summarise(names), []
    for row, z_score, shares in zip(means, z_scores, ways, strict=True):
        mean = dict(zip(names, row, strict=True))
        words = [_dwell(mean, dwell_quantiles), _pauses(mean)]
        if has_own_features:
            words += [_direction(mean), _side_of_cell(mean, side)]
        others = [i for i in np.argsort(-np.abs(z_score)) if names[i] not in _KNOWN_FEATURES]
        levels = np.searchsorted([-1.2, -0.4, 0.4, 1.2], z_score)
        words += [f"{LEVELS[levels[i]]} {names[i]}" for i in others[:3]]
        way = int(shares.argmax())
        if shares[way] >= MIN_WAY_SHARE and (way != GOES_ON or not has_own_features):
            words.append("goes straight on" if side and way == GOES_ON else WAYS[way])
        descriptions.append(", ".join(filter(None, words)) or "any visit")
    return descriptions


def duration(seconds: float) -> str:
    """Write a length of time in a unit that suits it, such as "5 min"."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 2 else f"{seconds:.1f} s"


def _dwell(mean: dict[str, float], quantiles: NDArray) -> str:
    """Name the usual dwell, by where it lies among the `quantiles` of all log dwells."""
    if "log_dwell" not in mean:
        return ""
    kinds = ("quick pass", "short visit", "longer visit", "long stay")
    kind = kinds[np.searchsorted(quantiles + 0.1, mean["log_dwell"])]
    return f"{kind} (about {duration(np.exp(min(mean['log_dwell'], 25)))})"


def _pauses(mean: dict[str, float]) -> str:
    if "pauses" not in mean:
        return ""
    kinds = ("no pause", "sometimes a pause", "one pause", "several pauses")
    return kinds[np.searchsorted([0.2, 0.7, 1.5], mean["pauses"])]


def _direction(mean: dict[str, float]) -> str:
    """Name the net direction of travel, if it makes up over half of the distance covered."""
    if {"heading_x", "heading_y"} <= mean.keys():
        x, y, distance = mean["heading_x"], mean["heading_y"], 1.0
    elif {"right", "left", "up", "down"} <= mean.keys():
        x, y = mean["right"] - mean["left"], mean["up"] - mean["down"]
        distance = np.hypot(mean["right"] + mean["left"], mean["up"] + mean["down"])
    else:
        return ""
    return "no one direction" if np.hypot(x, y) <= distance / 2 else f"heading {_compass(x, y)}"


def _side_of_cell(mean: dict[str, float], side: float | None) -> str:
    """Name the part of a square cell in which the visits lie, unless it is the middle."""
    if not side or not {"mean_x", "mean_y"} <= mean.keys():
        return ""
    x, y = mean["mean_x"] / side - 0.5, mean["mean_y"] / side - 0.5
    return f"in the cell's {_compass(x, y)}" if np.hypot(x, y) > 0.2 else ""


def _compass(x: float, y: float) -> str:
    return COMPASS[round(np.arctan2(y, x) / (np.pi / 4)) % 8]

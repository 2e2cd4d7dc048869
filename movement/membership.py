"""The membership attacks of `wayfold audit`: can one tell whose tracks a fit or a release used?

The people are split at random into three equal groups. The target is made from the *members*. The
attacker has the tracks of a *reference* group, and must tell the members from the *outsiders*.
"""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..algorithms.phmm.chains import InProcessRunner
from ..algorithms.phmm.forecasts import forecast_all
from ..algorithms.phmm.sequences import Sequences
from ..algorithms.phmm.training import fit_phmm
from ..algorithms.privacy.mechanism import TooFewPeople, release_tracks
from ..algorithms.privacy.membership import attack_power
from ..algorithms.privacy.tables import NONE, count_items, count_routes
from ..core.errors import WayfoldError
from ..core.progress import log
from ..storage.run import Record
from ..tracks.visits import PERSON, Visits, number_labels
from .fit_steps import fitted_model, prepare_fit
from .forecaster import Forecaster
from .options import DEFAULT_DELTA, MovementModelOptions
from .release_input import ReleaseInput

MEMBERS, OUTSIDERS, REFERENCE = range(3)
MIN_PEOPLE = 10  # in each group
MAX_FITTED_VISITS = 12_000  # about, in each group
SHORT_FIT = {"chains": 1, "sweeps": 60, "held_out": 0}
MIN_PROBABILITY = 1e-3  # of a move. One into a hidden cell counts as this.


class MembershipAttack(Record):
    """One attack. If it could not be made, it has only a `reason`."""

    members: int | None = None
    """How many people the target was made from."""
    auc: float | None = None
    """How often a member scores higher than an outsider. Guessing gives 0.5."""
    leaks: bool | None = None
    """Whether that is more than chance explains."""
    found: float | None = None
    """The share of the members who are found, if 5% of the outsiders are wrongly accused."""
    epsilon_at_least: float | None = None
    """A lower bound on the epsilon of any guarantee that the target could have."""
    reason: str | None = None
    """Why there was no attack."""


def attack_fit(visits: Visits, min_tracks: int, rng: np.random.Generator) -> MembershipAttack:
    """Score a person by how much likelier their moves are under the target than the reference.

    Both are short fits, as their model files would hold them. `visits` has a `person` column.
    """
    people = number_labels(visits.table[PERSON])
    most = max(MIN_PEOPLE, MAX_FITTED_VISITS * (int(people.max()) + 1) // len(people))
    groups = _split(int(people.max()) + 1, most, rng)
    if (n_members := int(np.sum(groups == MEMBERS))) < MIN_PEOPLE:
        return MembershipAttack(reason=f"An attack needs {3 * MIN_PEOPLE} people.")
    log.info("Attacking a fit on %s people.", f"{n_members:,}")
    is_scored = np.isin(groups, (MEMBERS, OUTSIDERS))[people]
    settings = {"seed": int(rng.integers(2**32)), "min_tracks": min_tracks}
    options = MovementModelOptions.resolve(SHORT_FIT, settings)
    scored, ratios = _rows(visits, is_scored), np.zeros(is_scored.sum())
    for group, sign in (MEMBERS, 1), (REFERENCE, -1):
        try:
            prepared = prepare_fit(_rows(visits, groups[people] == group), options)
        except WayfoldError:
            return MembershipAttack(reason="A fit on a third of the people would hide every cell.")
        fitted = fit_phmm(prepared.data, options, nullcontext(InProcessRunner()), lambda row: None)
        ratios += sign * _log_probabilities(Forecaster(fitted_model(prepared, fitted)), scored)
    return _scored(np.bincount(people[is_scored], ratios, len(groups)), groups)


def attack_release(visits: Visits, epsilon: float, rng: np.random.Generator) -> MembershipAttack:
    """Score a person by how far the released flows exceed the reference's along their moves."""
    people = number_labels(visits.table[PERSON])
    groups = _split(n_people := int(people.max()) + 1, n_people, rng)
    if (n_members := int(np.sum(groups == MEMBERS))) < MIN_PEOPLE:
        return MembershipAttack(reason=f"An attack needs {3 * MIN_PEOPLE} people.")
    log.info("Attacking a release of %s people.", f"{n_members:,}")
    members = ReleaseInput.of([_rows(visits, groups[people] == MEMBERS)], "person")
    try:
        released = release_tracks(members.private(epsilon, DEFAULT_DELTA), members.public_cells(()))
    except TooFewPeople:
        return MembershipAttack(
            reason=f"A third of the people are too few for epsilon {epsilon:g}."
        )
    everyone = ReleaseInput.of([visits], "person")
    assert everyone.people is not None
    number_of = {name: number for number, name in enumerate(released.cells)}
    numbers = np.array([number_of.get(name, NONE) for name in everyone.names])
    tracks, _ = everyone.tracks.renumbered(numbers, len(number_of))
    owns = count_items(everyone.people, np.arange(tracks.n_tracks), (n_people, tracks.n_tracks))
    moves = owns @ count_routes([released.moves], tracks)
    reference = moves[np.flatnonzero(groups == REFERENCE)]
    variances = released.flows.deviation**2 + 2 * reference.power(2).sum(axis=0) + 1
    excess = (released.flows.values - reference.sum(axis=0)) / variances
    return _scored(moves @ excess, groups, DEFAULT_DELTA)


def _split(n_people: int, most: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return each person's group. Those who are left over get a number that is no group's."""
    return rng.permutation(n_people) // max(1, min(n_people // 3, most))


def _rows(visits: Visits, keep: NDArray) -> Visits:
    return replace(visits, table=visits.table.filter(keep))


def _log_probabilities(forecaster: Forecaster, visits: Visits) -> NDArray[np.float64]:
    """Return the log probability that the model gives to the move after each visit."""
    model, (names, numbers) = forecaster.model, visits.numbered_cells()
    cells = forecaster.cell_numbers(names.to_pylist())[numbers]
    features = model.scaling.apply(visits.feature_matrix(model.features))
    sequences = Sequences.of_tracks(cells, features, visits.lengths, len(forecaster.outcomes) - 1)
    forecasts = forecast_all(model.posterior, sequences, model.scaling.blur, 1)
    probabilities = forecasts.probability_of_truth[:, 0] * (sequences.outcomes >= 0)
    return np.log(probabilities.clip(min=MIN_PROBABILITY))


def _scored(scores: NDArray, groups: NDArray, delta: float = 0) -> MembershipAttack:
    members, outsiders = scores[groups == MEMBERS], scores[groups == OUTSIDERS]
    return MembershipAttack(
        members=len(members), **attack_power(members, outsiders, delta)._asdict()
    )

"""What a fit found, as `result.json` holds it and as the command prints it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from ..algorithms.cells import Cell
from ..algorithms.phmm.evaluation import disagreeing
from ..algorithms.phmm.options import PhmmOptions
from ..algorithms.phmm.sampler import TRACED
from ..algorithms.phmm.training import PhmmData, PhmmFit
from ..core.progress import counted, log, report_result
from ..storage.run import Record, report_finished_run
from ..tracks.stages.tally import Tally
from ..tracks.visits import Visits
from .journey_routes import JourneyRoute
from .pattern_words import describe_patterns
from .sharing import GatedResult

MIN_STABILITY = 0.6  # A pattern or a journey type with less is marked as unsure.
MAX_UNSURE_SHARE = 0.2  # If unsure patterns have more of the visits, the run warns.
MIN_SCORED = 20  # held-out visits that a pattern needs for an accuracy of its own
MAX_PRINTED = 5  # journey types


class HorizonScores(Record):
    """One model's scores on the held-out visits, for horizons 1 to 5."""

    top1: list[float]
    """How often the likeliest cell is right."""
    log_loss: list[float]
    """In nats. It leaves out moves into hidden cells."""
    particle_share: list[float]
    """The share of 100 samples from the forecast that are right."""


class ReturningScores(Record):
    """How often the likeliest next cell is right, with and without each person's own visits."""

    scored_visits: int
    top1: float
    shared_top1: float


class JourneySummary(Record):
    """One journey type."""

    journey: int
    """Its number, from 1 for the commonest."""
    share: float
    """Its share of the tracks."""
    route: list[Cell]
    """The cells at which its tracks mostly stop, in their usual order."""
    visits: int
    """The median length of its tracks."""
    seconds: float | None
    """Their median duration, to two digits. None if the visits have no dwell."""
    stability: float
    """How well it is found again in half of the tracks, from 0 to 1."""


class PatternSummary(Record):
    """One movement pattern."""

    pattern: int
    """Its number, from 1 for the commonest."""
    description: str
    """The pattern in plain words."""
    share: float
    """Its share of the visits."""
    stability: float
    """How often a posterior draw agrees on its visits."""
    means: dict[str, float]
    """The mean of each feature."""
    top1: float | None = None
    """How often the model names the next cell of its held-out visits. None if those are few."""
    route_top1: float | None = None
    """The same for the best Markov model, which has the route and no hidden state."""


class ChainDiagnostics(Record):
    """Whether the chains agree on one quantity. Both are None if it never changed."""

    r_hat: float | None
    """The rank-normalised R-hat. Above 1.1, the chains disagree."""
    ess: float | None
    """The effective sample size."""


class FitResult(GatedResult):
    """What `fit` found, as `result.json` holds it."""

    states: int
    """The number of hidden states in use."""
    order: int
    """How many cells the next one depends on."""
    tracks: int
    """How many tracks were fitted."""
    visits: int
    """How many visits were fitted."""
    cells: int
    """How many distinct cells those have."""
    hidden_cells: int = 0
    """How many of the cells have too few people, and are in no file of the run."""
    features: list[str]
    """The names of the features."""
    scored_visits: int
    """How many held-out visits were scored."""
    scores: dict[str, HorizonScores]
    """The scores of the PHMM, such as `PHMM-2`, and of the Markov baselines `MM-1` to `MM-3`."""
    returning: ReturningScores | None = None
    """The scores for people who return, if forecasts use their own earlier visits."""
    diagnostics: dict[str, ChainDiagnostics]
    """The convergence of each traced quantity."""
    journeys: list[JourneySummary] = Field(default_factory=list)
    """The journey types, the commonest first."""
    patterns: list[PatternSummary]
    """The patterns, the commonest first."""
    fixes: Tally | None
    """How many fixes were read and dropped in making the visits, if they record that."""


def summarise_fit(
    visits: Visits,
    data: PhmmData,
    fitted: PhmmFit,
    routes: Sequence[JourneyRoute],
    options: PhmmOptions,
    sharing: dict[str, Any],
) -> FitResult:
    in_use = np.sort(fitted.traces[:, fitted.warm_up :, TRACED.index("states")], axis=None)
    states, returns = max(1, int(in_use[len(in_use) // 2])), fitted.returns
    returning = returns.scores._asdict() if returns and returns.scores else None
    return FitResult(
        states=states,
        order=options.order,
        tracks=len(visits.lengths),
        visits=len(data.sequences),
        cells=len(data.cell_names),
        hidden_cells=len(data.cell_names) - len(data.model_cells.named),
        features=visits.features,
        scored_visits=int(fitted.is_scored.sum()),
        scores={name: HorizonScores(**it.scores._asdict()) for name, it in fitted.scores.items()},
        returning=ReturningScores(**returning) if returning else None,
        diagnostics={
            name: ChainDiagnostics(**own._asdict()) for name, own in fitted.diagnostics.items()
        },
        journeys=[
            JourneySummary(
                journey=index + 1,
                share=np.mean(fitted.journeys.labels == index),
                route=[data.cell_names[cell] for cell in route.cells],
                visits=route.visits,
                seconds=route.seconds,
                stability=fitted.journeys.stability[index],
            )
            for index, route in enumerate(routes)
        ],
        patterns=_summarise_patterns(visits, data, fitted),
        fixes=visits.tally,
        warnings=_warnings(fitted, states, options),
        **sharing,
    )


def are_patterns_unsure(fitted: PhmmFit) -> bool:
    """Return whether the draws disagree on enough visits to change what a reader should believe."""
    patterns = fitted.patterns
    return bool(patterns.shares[patterns.stability < MIN_STABILITY].sum() > MAX_UNSURE_SHARE)


def report_fit(result: FitResult) -> None:
    report_result(f"Journey types: {len(result.journeys)}.")
    for journey in result.journeys[:MAX_PRINTED]:
        report_result(f"{journey.share:6.1%}  {' > '.join(map(str, journey.route))}")
    features = ", ".join(result.features) or "none"
    report_result(f"Patterns in use: {len(result.patterns)}. Features: {features}.")
    if hidden := result.hidden_cells:
        log.info(
            f"Hidden: {counted(hidden, 'cell')} that fewer than {result.min_tracks} people use."
        )
    if result.scores:
        phmm, *markov = (scores.top1[0] for scores in result.scores.values())
        report_result(
            f"The next cell was right for {phmm:.1%} of {result.scored_visits:,} held-out visits. "
            f"The best Markov model, which has only the route, got {max(markov):.1%}."
        )
    if result.returning:
        report_result(f"With each person's own earlier visits: {result.returning.top1:.1%}.")
    report_finished_run(result)


def _summarise_patterns(visits: Visits, data: PhmmData, fitted: PhmmFit) -> list[PatternSummary]:
    patterns, features = fitted.patterns, data.sequences.features
    words = describe_patterns(patterns.means, patterns.ways, features, data.features, visits.spec)
    accuracies: list[dict[str, Any]] = [{"top1": None, "route_top1": None}] * len(words)
    if fitted.scores:
        phmm, *markov = fitted.scores.values()
        best = max(markov, key=lambda model: model.scores.top1[0])
        labels = patterns.labels[fitted.is_scored]
        is_shown = data.gate.select(fitted.is_scored).allowed_items(labels, len(words))
        is_shown &= np.bincount(labels, minlength=len(words)) >= MIN_SCORED
        for index in np.flatnonzero(is_shown):
            top1, route_top1 = (model.is_right[labels == index].mean() for model in (phmm, best))
            accuracies[index] = {"top1": top1, "route_top1": route_top1}
    return [
        PatternSummary(
            pattern=index + 1,
            description=description,
            share=patterns.shares[index],
            stability=patterns.stability[index],
            means=dict(zip(data.features, patterns.means[index], strict=True)),
            **accuracies[index],
        )
        for index, description in enumerate(words)
    ]


def _warnings(fitted: PhmmFit, states: int, options: PhmmOptions) -> list[str]:
    warnings = []
    if are_patterns_unsure(fitted):
        remedy = " More `sweeps=` may help." if disagreeing(fitted.diagnostics) else ""
        warnings.append(
            "Many visits could as well belong to another pattern, so read the patterns' number and "
            f"shares as rough. Journey types and forecasts do not depend on them.{remedy}"
        )
    if states >= 0.9 * options.max_states > 1:
        warnings.append(
            f"Nearly all {options.max_states} states are in use. For finer forecasts, "
            "raise max_states in a `config=` file."
        )
    return warnings

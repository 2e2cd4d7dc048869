"""The learning of `wayfold embed`: deal the trips to the experts, train, score and group."""

import math
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from ..algorithms.destinations.atlas import new_atlas
from ..algorithms.destinations.desk import BatchRules, draw_approaches
from ..algorithms.destinations.ensemble import Ensemble
from ..algorithms.destinations.evaluation import Findings, group_trips, held_out_errors
from ..algorithms.destinations.folds import HELD_OUT, WITHHELD, deal_folds
from ..algorithms.destinations.learning import learn_destinations, new_blocks, take_in
from ..algorithms.destinations.steps import Trips
from ..algorithms.destinations.withholding import Supported
from ..algorithms.gate import Gate
from ..algorithms.phmm.scaling import Scaling
from ..algorithms.phmm.sequences import sample_tracks
from ..algorithms.seeding import on_any_gpu, repeatable_torch
from ..distributed.track_experts import track_experts
from ..errors import WayfoldError
from ..progress import log
from ..storage.run_folder import RunFolder
from .embed_settings import EmbedSettings
from .launch import launched
from .sharing import nothing_to_share

AFTERWARDS = 0.4  # of the updates so far, with every track
FEW_UPDATES = 32  # if so few were best, the blocks start afresh with every track
SHORTEST_TRIP = 3  # steps
TRACKS_AN_EXPERT = 10  # at least, or its batches would hold few stops


def learn(
    trips: Trips,
    sources: NDArray,
    supported: Supported,
    gate: Gate,
    extent: float,
    cells: bool,
    settings: EmbedSettings,
    address: str | None,
    run: RunFolder,
) -> Findings:
    """`sources` has each step's file. `extent` is the site's size, in the units of the spots."""
    rng, learner = np.random.default_rng(settings.seed), settings.learner
    if len(sources) > settings.max_steps:
        log.info(f"Learning from {settings.max_steps:,} of {len(sources):,} steps (max_steps).")
        kept = sample_tracks(trips.steps.tracks, settings.max_steps, rng)
        trips, sources = trips.select(kept), sources[kept]
        supported, gate = supported.select(kept), gate.select(kept)
    separation = learner.separation / extent if learner.separation else 0.1
    vicinity = learner.vicinity / extent if learner.vicinity else separation / 5
    if vicinity >= separation:
        raise WayfoldError("learner.vicinity must be less than learner.separation. Lower it.")
    rules = BatchRules(learner.stops_per_batch, learner.approaches_per_stop, separation, vicinity)
    _check_enough(trips, extent, cells, rules, settings.stay)
    folds = deal_folds(trips, settings.held_out, learner.blocks, rng)
    held, folds = folds == HELD_OUT, np.where(supported.teaches, folds, WITHHELD)
    if gate.hides and len(np.unique(folds[supported.teaches & ~held])) < 2:
        raise nothing_to_share("destination", gate)
    owners, taught = _deal_tracks(trips, sources, settings.experts), supported.to_learn_from(trips)
    shares = [(taught.select(owners == one), folds[owners == one]) for one in np.unique(owners)]

    def blank_for(steps: NDArray[np.bool_]) -> Ensemble:
        known = supported.to_show(trips, steps)
        atlas = new_atlas(known, extent, cells, rng)
        return Ensemble(atlas, Scaling.of(known.steps.motion), cells)

    with repeatable_torch(settings.seed), on_any_gpu(), ExitStack() as stack:
        stack.enter_context(launched(address, settings.cluster, run))
        blank = blank_for(~held)
        experts = stack.enter_context(track_experts(shares, blank, rules, rng))
        blocks = learn_destinations(
            experts, blank, learner, rng, lambda row: run.log({"stage": "encoder", **row}), run.memo
        )
        unseen = blank.with_members([block.member() for block in blocks])
        updates = math.ceil(AFTERWARDS * blocks[0].updates)
        if blocks[0].updates <= FEW_UPDATES:
            # The forecast is then mostly the places' own odds, so let every track add to them.
            blank, updates = blank_for(supported.teaches), blocks[0].updates
            experts = stack.enter_context(track_experts(shares, blank, rules, rng))
            blocks = new_blocks(blank, learner, rng)
        model = blank.with_members(take_in(experts, blocks, updates, rng, run.memo))
        batch = next(experts.batches([WITHHELD], 1))
        errors = held_out_errors(unseen, trips, held)
        halfway, groups = group_trips(model, trips, settings.seed)
    return Findings(
        model, trips, supported, gate, rules, len(shares), batch, errors, halfway, groups
    )


def _check_enough(trips: Trips, extent: float, cells: bool, rules: BatchRules, stay: float) -> None:
    on_the_way = np.bincount(trips.numbers, ~trips.arrived)
    if on_the_way.max() < SHORTEST_TRIP - cells:
        remedy = (
            "Summarise with a smaller --cell" if cells else "Check --id-column, raise --max-gap"
        )
        raise WayfoldError(
            "The tracks are too short: none gets far before it stops or ends. "
            f"{remedy}, or raise --stay from {stay:g} s."
        )
    goals = trips.goals[trips.ends][on_the_way > 0] / [extent, extent, 1]
    if len(goals) < rules.stops:
        raise WayfoldError(
            f"There are too few stops: a batch takes {rules.stops}, and the tracks lead to "
            f"{len(goals)}. Add tracks, lower --stay from {stay:g} s, or lower "
            "learner.stops_per_batch in a --config file."
        )
    rng = np.random.default_rng(0)
    if all(len(draw_approaches(goals, rules, rng)) < 2 for _ in range(20)):
        raise WayfoldError(
            "There are too few stops for a batch: every trip leads to one place. Lower --stay "
            f"from {stay:g} s, or learner.separation from {rules.separation * extent:.3g} in a "
            "--config file."
        )


def _deal_tracks(trips: Trips, sources: NDArray, experts: int | None) -> NDArray:
    """Each step's expert. Files stay whole if there are enough to go round."""
    tracks = trips.steps.tracks
    files, file_of = np.unique(sources, return_inverse=True)
    enough = max(1, (tracks[-1] + 1) // TRACKS_AN_EXPERT)
    experts = experts or min(max(len(files), 2), 4, enough)
    return (file_of if len(files) >= experts else tracks) % experts

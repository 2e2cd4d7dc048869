"""The central learner's loop: ask for batches, train, and test on the next ones."""

from collections.abc import Callable, Mapping
from itertools import count

import numpy as np

from ...errors import WayfoldError
from ...progress import report_progress
from ..experts.batch import SimilarityBatch
from ..experts.consistency import history_conflicts, skips_in_runs
from ..layout import Layout
from ..memo import FORGETFUL, Memo
from ..pooling.symbols import exact_symbols
from ..pooling.teams import History, Team, form_teams, read_machines
from ..seeding import on_any_gpu, repeatable_torch
from .agreement import batch_agreement
from .blocks import TRAINERS, BlockTraining
from .encoder import Encoder
from .service import unserved, with_all_experts
from .settings import LearnerSettings, TrainerName
from .trainer import Record

MAX_DOUBLINGS = 3
NUMBERS_PER_BATCH = 4_000_000
"""Batches of wide observations stop doubling here, since all of them are kept."""
PATIENCE = 4
"""Rounds without a gain or a new group before learning stops."""
FLAWLESS_ROUNDS = 2
LEAST_GAIN = 0.002
FLAWLESS = 1 - 1e-9
UPDATES_PER_RECORD = 20
TRUSTING_ROUNDS, LEAST_TRUSTED = 2, 0.8
"""If the encoder agrees less than this with an expert by then, the experts are doubted."""

Ask = Callable[[int], Mapping[str, SimilarityBatch]]
"""A number of steps -> a fresh batch from each live expert, by name."""


def learn_encoder(
    ask: Ask,
    layouts: tuple[Layout, Layout],
    trainer_name: TrainerName,
    settings: LearnerSettings,
    *,
    seed: int,
    record: Record,
    stored: History = (),
    kept: Encoder | None = None,
    guide: Callable[[Encoder], None] = lambda _: None,
    memo: Memo = FORGETFUL,
    first_update: int = 0,
) -> Encoder:
    """Each round's batches first test the encoder, and only then train it.

    `layouts` are those of the observations and the actions. `stored` batches are there from the
    start. Experts that the `kept` encoder does not predict get blocks after its own. Experts whose
    own judgement would mislead their exploring are sent the encoder as a `guide`. Rounds that are
    in the `memo` are not trained again. The experts do repeat theirs, to get back where they were.
    """
    history = _first_batches(ask, settings.batch_steps, stored, needed=kept is None)
    for _ in range(TRAINERS[trainer_name].extra_first_batches):
        history += _judged(ask(2 * settings.batch_steps))
    rng = np.random.default_rng(seed)
    training = BlockTraining(
        layouts, trainer_name, settings, rng, thinned(record, first_update), kept
    )
    best, doubted, stale, flawless = kept, False, 0, 0

    def teams_now() -> list[Team]:
        return teams_for(unserved(history, kept), trainer_name, settings, doubted=doubted)

    teams = teams_now()
    with repeatable_torch(seed), on_any_gpu():
        for done in range(1, settings.max_rounds + 1):
            if recalled := memo.recall(f"round{done}"):
                training.adopt(encoder := recalled)
            else:
                encoder = training.fit(teams)
            if any(team.is_pooled for team in teams):
                guide(encoder)

            groups = _groups_in_all(history)
            fresh = _judged(ask(_steps_after(done, layouts[0], settings)))
            history += fresh
            if done >= TRUSTING_ROUNDS and not doubted:
                newest = [one for one in dict(history).values() if one.group_count > 1]
                doubted = any(batch_agreement(encoder, one).skill < LEAST_TRUSTED for one in newest)
            teams = teams_now() if fresh or done == TRUSTING_ROUNDS else teams
            score = team_score(encoder, teams)
            # Measured again, since exploring makes later batches harder.
            best_score = team_score(best, teams) if best else -1.0
            if score >= best_score:
                best = encoder
            more_groups = _groups_in_all(history) > groups
            stale = 0 if more_groups or score > best_score + LEAST_GAIN else stale + 1
            flawless = flawless + 1 if max(score, best_score) > FLAWLESS else 0

            groups = max((batch.group_count for _, batch in history), default=0)
            if not recalled:
                record({"round": done, "agreement": score, "groups": groups})
                memo.keep(f"round{done}", encoder)
            report_progress("Encoder rounds", done, settings.max_rounds, f"agreement {score:.1%}")
            if stale >= PATIENCE or flawless >= FLAWLESS_ROUNDS:
                break
    assert best is not None
    return with_all_experts(best, history)


def learn_exactly(
    history: History,
    layouts: tuple[Layout, Layout],
    settings: LearnerSettings,
    *,
    seed: int,
    record: Record,
    kept: Encoder | None,
) -> Encoder | None:
    """From flawless batches that already show every step. None if there is no task to learn."""
    new = unserved(history, kept)
    if not new:
        return kept and with_all_experts(kept, history)
    symbols = exact_symbols(
        [batch for _, batch in new], with_actions=bool(settings.previous_action)
    )
    readings, _ = read_machines(new, symbols)
    teams = [Team.as_judged([new[at] for at in reading.batches]) for reading in readings]
    rng = np.random.default_rng(seed)
    training = BlockTraining(layouts, "match", settings, rng, thinned(record), kept)
    with repeatable_torch(seed), on_any_gpu():
        for _ in range(settings.max_rounds):
            if team_score(encoder := training.fit(teams), teams) > FLAWLESS:
                break
    return with_all_experts(encoder, history)


def gather(
    ask: Ask, observations: Layout, settings: LearnerSettings, stored: History, *, needed: bool
) -> tuple[History, History]:
    """Batches to train on without further asking, and one more from each expert to test on.

    They go on for as long as exploring finds new groups.
    """
    history = _first_batches(ask, settings.batch_steps, stored, needed=needed)
    for done in range(1, settings.max_rounds + 1):
        groups = _groups_in_all(history)
        fresh = _judged(ask(_steps_after(done, observations, settings)))
        is_enough = done > MAX_DOUBLINGS + 1 and _groups_in_all(history + fresh) == groups
        if is_enough or done == settings.max_rounds:
            break
        history += fresh
    return history, fresh


def teams_for(
    history: History, trainer_name: TrainerName, settings: LearnerSettings, *, doubted: bool
) -> list[Team]:
    if not history:
        return []
    teams = form_teams(history, with_actions=settings.previous_action, doubted=doubted)
    # The paper's trainers can remember more than the groups show, with no machine's help.
    is_one_pool = len(teams) == 1 and teams[0].is_pooled
    if trainer_name != "match" and is_one_pool and all(map(_is_faithful, dict(history).values())):
        return [Team.as_judged(history)]
    return teams


def _steps_after(rounds: int, observations: Layout, settings: LearnerSettings) -> int:
    most = max(settings.batch_steps, NUMBERS_PER_BATCH // len(observations.sizes))
    return min(settings.batch_steps * 2 ** min(rounds, MAX_DOUBLINGS), most)


def _is_faithful(batch: SimilarityBatch) -> bool:
    return not skips_in_runs(batch) and not history_conflicts(batch, with_actions=False)


def thinned(record: Record, first: int = 0) -> Record:
    """Numbers the updates, and records a few of them."""
    updates = count(first)

    def on_update(figures: dict[str, float]) -> None:
        if (update := next(updates)) % UPDATES_PER_RECORD == 0:
            record({"update": update, **figures})

    return on_update


def _first_batches(
    ask: Ask, steps: int, stored: History, *, needed: bool
) -> list[tuple[str, SimilarityBatch]]:
    """Ever larger batches, until one tells two tasks apart."""
    for doubling in range(MAX_DOUBLINGS + 2):
        found = ask(steps * 2**doubling)
        history = [*((name, batch) for name, batch in stored if batch.group_count), *_judged(found)]
        if not needed or unserved(history, None):
            return history
    raise WayfoldError(
        f"Every batch from {', '.join([*dict(stored), *found])} has a single group or none, so "
        "there is nothing to tell apart. Check that the judge gives different tasks different "
        "labels, or that the reward depends on more than the last observation. If walks seldom "
        "finish the first task, raise learner.batch_steps."
    )


def _judged(found: Mapping[str, SimilarityBatch]) -> list[tuple[str, SimilarityBatch]]:
    return [(name, batch) for name, batch in found.items() if batch.group_count]


def team_score(encoder: Encoder, teams: list[Team]) -> float:
    batches = [batch for team in teams for batch in team.latest]
    return float(np.mean([batch_agreement(encoder, batch).balanced for batch in batches] or 1))


def _groups_in_all(history: History) -> int:
    """The most that each expert has shown in one batch, summed."""
    most: dict[str, int] = {}
    for name, batch in history:
        most[name] = max(most.get(name, 0), batch.group_count)
    return sum(most.values())

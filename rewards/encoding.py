"""Learning the encoder from one survey of the environment, which all live experts judge."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from ..algorithms.batches import SimilarityBatch
from ..algorithms.control.systematic_exploration import SystematicExplorer
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.observed_switches import ObservedSwitches, observe_switches
from ..core.errors import WayfoldError
from ..core.progress import log
from ..distributed.cluster import Cluster
from ..distributed.expert_pool import ExpertPool, start_expert_pool
from ..distributed.runtime import warn_of_uploads
from ..storage.agents import read_machines, write_encoder, write_machines
from ..storage.rollouts import read_rollouts
from ..storage.run import RunFolder, RunResult
from .problem import Problem, record_code

# Steps of `train`, `compare` and `sweep`: learn or reuse the encoder, test it, and report.
#
# These jobs import torch, RLlib and Matplotlib where they first need them. That takes seconds,
# and a mistake in the input should be reported before.

SLOW_IMPORTS = "sklearn.tree", "torch._dynamo"
"""torch's optimisers import the latter."""
EXPERTS_AT_FULL_SIZE = 4
ENCODING = "encoding"
"""The checkpoint of all that the experts are needed for, but paying."""
ENCODER_ALONE = "encoder"
"""An earlier checkpoint, as soon as the encoder is stored. With it, a failed job's run is kept."""


@dataclass(frozen=True)
class Encoding:
    encoder: Encoder
    figures: dict[str, Any]
    """Its part of `result.json`."""
    held_out: SimilarityBatch | None
    """The batch with the most groups, for figure 1."""
    machines: list[ObservedSwitches]

    def warn(self, warning: str) -> None:
        self.figures["warnings"].append(warning)
        log.warning("%s", warning)


@contextmanager
def start_experts(
    problem: Problem[Any], run: RunFolder, cluster: Cluster, until: str = ENCODING
) -> Iterator[ExpertPool]:
    """Past the checkpoint `until`, a resumed job needs only the expert that pays."""
    experts, payer = problem.roster.live, problem.payer
    if run.checkpointer.load(until):
        experts = {name: expert for name, expert in experts.items() if name == payer}
    warn_of_uploads(experts.values())
    # A reused encoder must not be tested on the very walks that trained it under this seed.
    seed = [problem.settings.seed, int(problem.reused is not None)]
    needed = [payer] if payer else [] if problem.roster.stored else None

    def record(row: dict[str, str]) -> None:
        run.log({"stage": "experts", **row})

    with start_expert_pool(experts, problem.source, seed, cluster, record, needed) as panel:
        if payer and not panel.holds_reward()[payer]:
            raise WayfoldError(
                f"The expert {payer} judges tasks and holds no reward. Give `reward_of=` "
                "one that was made with Expert.from_reward, or leave it out."
            )
        record_code(problem, run, panel.fingerprints)
        yield panel


def encode(problem: Problem[Any], run: RunFolder, panel: ExpertPool) -> Encoding:
    """Learn from walks that the experts take themselves, and test on more of those."""
    from ..algorithms.encoder.training import learn_encoder

    settings, encoder = problem.settings, problem.reused
    seen = [batch for _, batch in problem.roster.stored]

    def ask(steps: int) -> dict[str, SimilarityBatch]:
        seen.extend((found := share_out(panel, steps)).values())
        return found

    if encoder is None or problem.learns:
        updates = [row["update"] for row in run.logged("encoder") if "update" in row]
        encoder = learn_encoder(
            ask,
            problem.spaces,
            settings.trainer,
            settings.learner,
            seed=settings.seed,
            log_metrics=lambda row: run.log({"stage": "encoder", **row}),
            stored=problem.roster.stored,
            reused=encoder,
            send_guide=panel.guide,
            checkpointer=run.checkpointer,
            first_update=updates[-1] + 1 if updates and run.checkpointer.load("round1") else 0,
        )
    return assess(problem, run, encoder, seen, hold_out(problem, panel))


def share_out(panel: ExpertPool, steps: int) -> dict[str, SimilarityBatch]:
    """A batch from each. Many experts share the work of a few."""
    return panel.sample(steps * EXPERTS_AT_FULL_SIZE // max(len(panel.seats), EXPERTS_AT_FULL_SIZE))


def hold_out(problem: Problem[Any], panel: ExpertPool) -> dict[str, SimilarityBatch]:
    settings = problem.settings
    held_out = panel.sample(settings.learner.held_out_steps, explore=False)
    # Where random walks never leave an expert's first task, exploring ones test it instead.
    if stuck := [name for name, batch in held_out.items() if batch.group_count < 2]:
        explored = panel.sample(settings.learner.batch_steps)
        held_out |= {name: explored[name] for name in stuck if name in explored}
    return held_out | problem.roster.held_out


def assess(
    problem: Problem[Any],
    run: RunFolder,
    encoder: Encoder,
    seen: Sequence[SimilarityBatch],
    held_out: Mapping[str, SimilarityBatch],
) -> Encoding:
    """Store the encoder, and say what the held-out batches show. It was trained on `seen`."""
    from ..algorithms.encoder.evaluation import ExpertEvaluation, evaluation_warnings

    settings = problem.settings
    write_encoder(run.path, encoder)
    findings = [
        ExpertEvaluation.of(name, encoder, batch, learned=problem.learns)
        for name, batch in held_out.items()
    ]
    tested = [one for one in findings if one.accuracy is not None and one.verdict != "discounted"]
    kept = len(problem.reused.blocks) if problem.reused else 0
    figures = {
        "env": problem.source.name,
        "seed": settings.seed,
        "max_episode_steps": problem.source.max_episode_steps,
        "trainer": settings.trainer if len(encoder.blocks) > kept else None,
        "tasks": encoder.task_count,
        "blocks": [{"experts": one.experts, "tasks": one.task_count} for one in encoder.blocks],
        "uses_actions": encoder.uses_actions,
        "task_accuracy": min((finding.accuracy or 0 for finding in tested), default=None),
        "separated": all(finding.separated for finding in tested) if tested else None,
        "experts": [asdict(finding) for finding in findings],
        "discounted": [finding.name for finding in findings if finding.verdict == "discounted"],
        "warnings": evaluation_warnings(findings, settings.trainer, problem.roster.held_out),
    }
    for warning in figures["warnings"]:
        log.warning("%s", warning)

    earlier = read_machines(settings.encoder) if problem.reused else []
    machines = [
        replace(earlier[at], experts=[*block.experts])
        if at < len(earlier)
        else observe_switches(encoder, at, [*seen, *held_out.values()])
        for at, block in enumerate(encoder.blocks)
    ]
    richest = max(
        (held_out[one.name] for one in tested), key=lambda one: one.group_count, default=None
    )
    write_machines(run.path, machines)
    return Encoding(encoder, figures, richest, machines)


def finish(run: RunFolder, encoding: Encoding, figures: dict[str, Any]) -> RunResult:
    from .report import agent_page

    faults = [row for row in run.logged("experts") if "warning" in row]
    figures = figures | {
        "faults": [{"expert": row["expert"], "event": row["event"]} for row in faults],
        "warnings": [*dict.fromkeys([*figures["warnings"], *(row["warning"] for row in faults)])],
    }
    write_machines(run.path, encoding.machines)  # Version 0.1 stored none before this point.
    curves = run.logged("encoder"), run.logged("policy")
    page = agent_page(figures, encoding.encoder, encoding.held_out, *curves, encoding.machines)
    return run.finish(RunResult.model_validate(figures), page)


LEAST_PREDICTED = 0.995


@contextmanager
def surveying(
    problem: Problem[Any], panel: ExpertPool, *, brief: bool
) -> Iterator[SystematicExplorer]:
    """A survey that goes on from that of the reused run, where that is sound."""
    settings = problem.settings
    rng = np.random.default_rng([settings.seed, int(problem.reused is not None)])
    with problem.source.make() as env:
        survey = SystematicExplorer(
            env, problem.source.max_episode_steps, settings.plan, rng, may_give_up=brief
        )
        # Stored walks have no `info` and no pay, so they serve only experts that hold a reward.
        if problem.reused and problem.payer and all(panel.holds_reward().values()):
            world = world_name(problem), problem.source.fingerprint
            survey.reuse(read_rollouts(settings.encoder, *world, *problem.spaces))
        survey.explore_until_repeats()
        yield survey


def encode_alone(problem: Problem[Any], run: RunFolder, panel: ExpertPool) -> Encoding:
    """For ``policy='none'``."""
    if not isinstance(problem.spaces[1], Discrete):
        return encode(problem, run, panel)
    with surveying(problem, panel, brief=True) as survey:
        return encode_by_survey(problem, run, panel, survey, partial(hold_out, problem, panel))


def world_name(problem: Problem[Any]) -> str:
    described = problem.source.name, problem.settings.env_options, problem.source.max_episode_steps
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()


def encode_by_survey(
    problem: Problem[Any],
    run: RunFolder,
    panel: ExpertPool,
    survey: SystematicExplorer,
    held_back: Callable[[], Mapping[str, SimilarityBatch]],
) -> Encoding:
    """Where one look at each step is too few, the experts take walks of their own instead."""
    from ..algorithms.control.task_exploration import explore_tasks
    from ..algorithms.encoder.evaluation import batch_agreement
    from ..algorithms.encoder.training import learn_encoder_exactly

    settings = problem.settings
    if problem.reused and not problem.learns:
        return assess(problem, run, problem.reused, [], held_back())
    is_live = settings.trainer == "match" and not problem.roster.stored
    if is_live and (found := explore_tasks(survey, partial(panel.judge, adding=True))):
        history, by_action = found
        if by_action and settings.learner.previous_action is False:
            return encode(problem, run, panel)
        acts = by_action or bool(settings.learner.previous_action)
        encoder = learn_encoder_exactly(
            history,
            problem.spaces,
            settings.learner.model_copy(update={"previous_action": acts}),
            seed=settings.seed,
            log_metrics=lambda row: run.log({"stage": "encoder", **row}),
            reused=problem.reused,
        )
        held_out = held_back() if encoder else {}
        telling = [batch for batch in held_out.values() if batch.group_count > 1]
        if encoder and all(
            batch_agreement(encoder, one).purity >= LEAST_PREDICTED for one in telling
        ):
            return assess(problem, run, encoder, [history[0][1]], held_out)
    return encode(problem, run, panel)

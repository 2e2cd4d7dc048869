"""The two ways of learning an encoder from the experts, and its test on held-out episodes.

`infer_exactly` explores the environment systematically, has every expert judge those same
episodes, and infers each expert's task machine. It takes few steps, but needs discrete
observations and experts that make no mistakes. `train_in_rounds` lets each expert sample batches
of its own until the encoder predicts them. It always applies. `train.py` chooses between the two,
unless `encoder_without_memory` finds that there is nothing to learn.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Discrete

from ..algorithms.batches import SimilarityBatch
from ..algorithms.control.systematic_exploration import SystematicExplorer
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.observed_switches import ObservedSwitches, observe_switches
from ..core.progress import log
from ..distributed.expert_pool import ExpertPool
from ..experts.client import FindMemory, FollowEncoder, HasReward, JudgeRollouts
from ..storage.agents import read_machines, write_encoder, write_machines
from ..storage.rollouts import read_rollouts
from ..storage.run import RunFolder
from .problem import Problem
from .results import AgentResult, BlockSize, ExpertFault, ExpertScore

if TYPE_CHECKING:
    from ..algorithms.encoder.evaluation import ExpertEvaluation

ENCODER = "encoder"
"""Checkpoint key of the `TrainedEncoder`. Once it is saved, experts are needed only for rewards,
and a job that fails keeps its folder."""
MIN_PURITY = 0.995
"""The share of each held-out batch that an exactly inferred encoder must predict."""
EXPERTS_AT_FULL_SIZE = 4
"""The steps of a round are capped at this many experts' worth, and shared among all of them."""
UNEXPLAINED_REWARD = (
    "The reward varies in a way that neither the observation nor any memory that was tried "
    "accounts for. If that is chance, all is well. If it follows a rule, name an `expert=` that "
    "knows the rule."
)

HeldOut = Mapping[str, SimilarityBatch]
"""A batch from each expert that the encoder was not trained on, by the expert's name."""


@dataclass(frozen=True)
class TrainedEncoder:
    """An encoder, with what the held-out batches say about it."""

    encoder: Encoder
    evaluations: list["ExpertEvaluation"]
    machines: list[ObservedSwitches]
    """For each block, its tasks and what switches them."""
    plotted_batch: SimilarityBatch | None
    """The held-out batch with the most groups, whose embeddings the report shows."""
    warnings: list[str]


class NoExactEncoder(Exception):
    """Exact inference does not work on this problem. The message says why."""


@contextmanager
def start_explorer(
    problem: Problem[Any], pool: ExpertPool, *, may_give_up: bool
) -> Iterator[SystematicExplorer | None]:
    """Begin a systematic exploration of the environment. Yields None unless actions are discrete.

    It goes on from the episodes that the run of `encoder=` stored, where those are still valid.
    """
    if not (problem.source.can_play and isinstance(problem.spaces[1], Discrete)):
        yield None
        return
    options, rng = problem.options, np.random.default_rng(problem.seed)
    with problem.source.make() as env:
        horizon = problem.source.max_episode_steps
        explorer = SystematicExplorer(env, horizon, options.plan, rng, may_give_up=may_give_up)
        # Stored episodes have no `info` and no rewards, so they serve only experts with a reward.
        if problem.reused and problem.reward_expert and all(pool.ask(HasReward()).values()):
            explorer.reuse(read_rollouts(options.encoder, *env_identity(problem), problem.spaces))
        explorer.explore_until_repeats()
        yield explorer


def env_identity(problem: Problem[Any]) -> tuple[str, str]:
    """Return a hash of the environment's name and options, and the fingerprint of its code."""
    described = problem.source.name, problem.options.env_options, problem.source.max_episode_steps
    text = json.dumps(described, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest(), problem.source.fingerprint


def encoder_without_memory(
    problem: Problem[Any], run: RunFolder, pool: ExpertPool
) -> TrainedEncoder | None:
    """Return an encoder with a single task, if every expert finds that the reward has no memory."""
    from ..algorithms.encoder.register_training import memoryless_encoder

    if problem.reused or problem.experts.stored:
        return None
    findings = {*pool.ask(FindMemory()).values()}
    if "memory" in findings:
        return None
    log.info("Going on with the bare observation, because no memory helps to predict the reward.")
    batch, *_ = sample_training(pool, problem.options.learner.batch_steps).values()
    encoder = memoryless_encoder(batch, problem.spaces, pool.live)
    trained = store_and_evaluate(problem, run, encoder, [], {})
    warnings = [UNEXPLAINED_REWARD] if "unexplained" in findings else []
    for warning in warnings:
        log.warning("%s", warning)
    return replace(trained, warnings=warnings)


def infer_exactly(
    problem: Problem[Any],
    run: RunFolder,
    pool: ExpertPool,
    explorer: SystematicExplorer,
    get_held_out: Callable[[], HeldOut],
) -> TrainedEncoder:
    """Explore until each observation has been judged under each task, and fit the encoder to that.

    Raises `NoExactEncoder` if the exploration is incomplete, or its tasks fail on held-out batches.
    """
    from ..algorithms.control.planning import explore_tasks
    from ..algorithms.encoder.evaluation import batch_agreement
    from ..algorithms.encoder.training import learn_encoder_exactly

    options = problem.options.learner
    explored = explore_tasks(explorer, lambda new: pool.ask(JudgeRollouts(new, append=True)))
    if not explored:
        raise NoExactEncoder(
            "the environment is too large or too random to explore fully, or an expert skips "
            "steps or contradicts itself"
        )
    batches, needs_actions = explored
    if needs_actions and options.previous_action is False:
        raise NoExactEncoder("the tasks depend on the action, and learner.previous_action is false")
    reads_actions = needs_actions or bool(options.previous_action)
    encoder = learn_encoder_exactly(
        batches,
        problem.spaces,
        options.model_copy(update={"previous_action": reads_actions}),
        seed=problem.options.seed,
        log_metrics=lambda row: run.log({"stage": "encoder", **row}),
        reused=problem.reused,
    )
    if not encoder:
        raise NoExactEncoder("the exploration found only one task")
    held_out = get_held_out()
    for name, batch in held_out.items():
        if batch.group_count > 1 and batch_agreement(encoder, batch).purity < MIN_PURITY:
            raise NoExactEncoder(f"the inferred tasks do not predict the held-out batch of {name}")
    # All experts judged the same episodes, so one batch holds all that was seen.
    return store_and_evaluate(problem, run, encoder, [batches[0][1]], held_out)


def train_in_rounds(problem: Problem[Any], run: RunFolder, pool: ExpertPool) -> TrainedEncoder:
    """Ask each expert for a batch, train on all batches so far, and repeat while that helps."""
    from ..algorithms.encoder.training import learn_encoder

    stored = pool.stored_batches()
    seen = [batch for _, batch in stored]

    def sample(steps: int) -> dict[str, SimilarityBatch]:
        batches = sample_training(pool, steps)
        seen.extend(batches.values())
        return batches

    def send_guide(encoder: Encoder) -> None:
        pool.ask(FollowEncoder(encoder))

    # A resumed job goes on numbering its updates.
    updates = [row["update"] for row in run.logged("encoder") if "update" in row]
    encoder = learn_encoder(
        sample,
        problem.spaces,
        problem.options.trainer,
        problem.options.learner,
        seed=problem.options.seed,
        log_metrics=lambda row: run.log({"stage": "encoder", **row}),
        stored=stored,
        reused=problem.reused,
        send_guide=send_guide,
        checkpointer=run.checkpointer,
        first_update=updates[-1] + 1 if updates and run.checkpointer.load("round1") else 0,
        prefers_machines=problem.options.policy == "plan",
    )
    return store_and_evaluate(problem, run, encoder, seen, sample_held_out(problem, pool))


def sample_training(pool: ExpertPool, steps: int) -> dict[str, SimilarityBatch]:
    """Return a batch from each live expert, in which it seeks out its rare tasks."""
    return pool.sample(steps * EXPERTS_AT_FULL_SIZE // max(len(pool.live), EXPERTS_AT_FULL_SIZE))


def sample_held_out(problem: Problem[Any], pool: ExpertPool) -> HeldOut:
    """Return a batch of random episodes from each expert, to test the encoder on."""
    batches = pool.sample(problem.options.learner.held_out_steps, explore=False)
    # Where random episodes never leave an expert's first task, exploring ones test it instead.
    if stuck := [name for name in pool.live if name in batches and batches[name].group_count < 2]:
        explored = pool.sample(problem.options.learner.batch_steps)
        batches |= {name: explored[name] for name in stuck if name in explored}
    return batches


def store_and_evaluate(
    problem: Problem[Any],
    run: RunFolder,
    encoder: Encoder,
    seen: Sequence[SimilarityBatch],
    held_out: HeldOut,
) -> TrainedEncoder:
    """Write the encoder, trained on `seen`, and its task machines. Test it on `held_out`."""
    from ..algorithms.encoder.evaluation import ExpertEvaluation, evaluation_warnings

    write_encoder(run.path, encoder)
    evaluations = [
        ExpertEvaluation.of(name, encoder, batch, learned=problem.learns_encoder)
        for name, batch in held_out.items()
    ]
    warnings = evaluation_warnings(evaluations, problem.options.trainer, problem.experts.stored)
    for warning in warnings:
        log.warning("%s", warning)

    reused = read_machines(problem.options.encoder) if problem.reused else []
    machines = [
        replace(reused[index], experts=[*block.experts])
        if index < len(reused)
        else observe_switches(encoder, index, [*seen, *held_out.values()] * block.is_task_machine)
        for index, block in enumerate(encoder.blocks)
    ]
    write_machines(run.path, machines)
    tested = [held_out[expert.name] for expert in _tested(evaluations)]
    plotted = max(tested, key=lambda batch: batch.group_count, default=None)
    return TrainedEncoder(encoder, evaluations, machines, plotted, warnings)


def agent_result(
    problem: Problem[Any], run: RunFolder, trained: TrainedEncoder, warnings: Sequence[str] = ()
) -> AgentResult:
    """Return the part of a result about the encoder and the experts, with further `warnings`."""
    encoder, tested = trained.encoder, _tested(trained.evaluations)
    reused_blocks = len(problem.reused.blocks) if problem.reused else 0
    faults = [row for row in run.logged("experts") if "warning" in row]
    all_warnings = [*trained.warnings, *warnings, *(row["warning"] for row in faults)]
    return AgentResult(
        env=problem.source.name,
        seed=problem.options.seed,
        max_episode_steps=problem.source.max_episode_steps,
        trainer=problem.options.trainer if len(encoder.blocks) > reused_blocks else None,
        tasks=encoder.task_count,
        blocks=[
            BlockSize(
                experts=[*block.experts], tasks=block.task_count, remembers=encoder.describe(i)
            )
            for i, block in enumerate(encoder.blocks)
        ],
        needs_memory=encoder.task_count > 1,
        uses_actions=encoder.uses_actions,
        task_accuracy=min((expert.accuracy or 0 for expert in tested), default=None),
        separated=all(expert.separated for expert in tested) if tested else None,
        experts=[ExpertScore(**asdict(expert)) for expert in trained.evaluations],
        discounted=[each.name for each in trained.evaluations if each.verdict == "discounted"],
        faults=[ExpertFault(expert=row["expert"], event=row["event"]) for row in faults],
        optimum=problem.optimum,
        warnings=[*dict.fromkeys(all_warnings)],
    )


def _tested(evaluations: list["ExpertEvaluation"]) -> list["ExpertEvaluation"]:
    """Leave out the experts whose held-out batch says nothing about the encoder."""
    return [each for each in evaluations if each.verdict not in ("untested", "discounted")]

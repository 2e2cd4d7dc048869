"""The two ways of learning an encoder from the experts, and its test on held-out episodes.

`infer_exactly` explores the environment systematically, has every expert judge those same
episodes, and infers each expert's task machine. It takes few steps, but needs discrete
observations and experts that make no mistakes. `train_in_rounds` lets each expert sample batches
of its own until the encoder predicts them. It always applies. `train.py` chooses between the two,
unless `learn_any_memory` finds that there is nothing to learn.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Discrete

from ..algorithms.batches import NamedBatches, SimilarityBatch
from ..algorithms.control.systematic_exploration import SystematicExplorer
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.inputs import Spaces
from ..algorithms.encoder.observed_switches import (
    ObservedSwitches,
    SwitchFrames,
    observe_switches,
    switching_frames,
)
from ..algorithms.encoder.preprocessor import Preprocessor
from ..algorithms.frames import MAX_FRAME_BYTES
from ..algorithms.spaces import Layout
from ..core.progress import log
from ..distributed.expert_pool import ExpertPool
from ..experts.client import Finding, FindMemory, FollowEncoder, HasReward, JudgeRollouts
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
PREPROCESSOR = "preprocessor"
MIN_PURITY = 0.995
"""The share of each held-out batch that an exactly inferred encoder must predict."""
MAX_HELD_OUT_TASKS = 32
"""With more tasks than this, a held-out batch is not expected to reach them all."""
MAX_FRAMES_AT_ONCE = 5_000
EXPERTS_AT_FULL_SIZE = 4
"""The steps of a round are capped at this many experts' worth, and shared among all of them."""
UNEXPLAINED_REWARD = (
    "The reward varies in a way that neither the observation nor any memory that was tried "
    "accounts for. If that is chance, all is well. If it follows a rule, name an `expert=` that "
    "knows the rule."
)
PARTLY_EXPLAINED_REWARD = (
    "The memory that was found accounts for only some of the rewards. If the others are chance, "
    "all is well. If they follow a rule, the agent may fall short: name an `expert=` that knows it."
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
    switch_frames: list[SwitchFrames] = field(default_factory=list)
    """If the observation has an image, a held-out example of each switch."""
    unexplained_rewards: bool = False


class NoExactEncoder(Exception):
    """Exact inference does not work on this problem. The message says why."""


@contextmanager
def start_explorer(
    problem: Problem[Any], pool: ExpertPool, *, may_give_up: bool
) -> Iterator[SystematicExplorer | None]:
    """Begin a systematic exploration of the environment. Yields None where none is possible.

    It goes on from the episodes that the run of `encoder=` stored, where those are still valid.
    """
    is_enumerable = isinstance(problem.spaces[1], Discrete) and not problem.needs_preprocessor
    if not (problem.source.can_play and is_enumerable):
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


def learn_any_memory(
    problem: Problem[Any],
    run: RunFolder,
    pool: ExpertPool,
    learn_memory: Callable[[], TrainedEncoder],
) -> TrainedEncoder:
    """Call `learn_memory`, unless every expert finds that the reward has none.

    It warns if rewards are left unexplained, and no expert knows better.
    """
    implies_memory = problem.reused or problem.experts.stored
    findings: set[Finding] = {"memory"} if implies_memory else {*pool.ask(FindMemory()).values()}
    has_memory = findings & {"memory", "partial memory"}
    trained = learn_memory() if has_memory else _encoder_without_memory(problem, run, pool)
    if "memory" in findings or not findings & {"partial memory", "unexplained"}:
        return trained
    warning = PARTLY_EXPLAINED_REWARD if has_memory else UNEXPLAINED_REWARD
    log.warning("%s", warning)
    return replace(trained, warnings=[*trained.warnings, warning], unexplained_rewards=True)


def _encoder_without_memory(
    problem: Problem[Any], run: RunFolder, pool: ExpertPool
) -> TrainedEncoder:
    from ..algorithms.encoder.register_training import memoryless_encoder

    log.info("Going on with the bare observation, because no memory helps to predict the reward.")
    reduced = ReducedBatches.of(problem, run, pool)
    batch, *_ = (
        dict(reduced.first) or reduced.sample(problem.options.learner.batch_steps)
    ).values()
    encoder = reduced.attach(memoryless_encoder(batch, reduced.spaces, pool.live))
    return store_and_evaluate(problem, run, encoder, [], {})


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

    reduced = ReducedBatches.of(problem, run, pool)
    seen = [batch for _, batch in reduced.first]

    def sample(steps: int, explore: bool = True) -> dict[str, SimilarityBatch]:
        batches = reduced.sample(steps, explore)
        seen.extend(batches.values())
        return batches

    def send_guide(encoder: Encoder) -> None:
        pool.ask(FollowEncoder(reduced.attach(encoder)))

    # A resumed job goes on numbering its updates.
    updates = [row["update"] for row in run.logged("encoder") if "update" in row]
    encoder = learn_encoder(
        sample,
        reduced.spaces,
        problem.options.trainer,
        problem.options.learner,
        seed=problem.options.seed,
        log_metrics=lambda row: run.log({"stage": "encoder", **row}),
        stored=reduced.first,
        reused=problem.reused_without_preprocessor,
        send_guide=send_guide,
        checkpointer=run.checkpointer,
        first_update=updates[-1] + 1 if updates and run.checkpointer.load("round1") else 0,
        prefers_machines=problem.options.policy == "plan",
    )
    encoder, held_out = reduced.attach(encoder), sample_held_out(problem, pool, seen)
    return store_and_evaluate(problem, run, encoder, [] if reduced.preprocessor else seen, held_out)


@dataclass(frozen=True)
class ReducedBatches:
    """The experts' batches as the memories read them, which is after the preprocessor, if any."""

    pool: ExpertPool
    spaces: Spaces
    layout: Layout
    """That of the environment's own observations."""
    preprocessor: Preprocessor | None
    first: NamedBatches
    """The stored batches, and those that trained the preprocessor."""

    @classmethod
    def of(cls, problem: Problem[Any], run: RunFolder, pool: ExpertPool) -> "ReducedBatches":
        """Learn the preprocessor, if one is needed and the reused encoder does not bring it."""
        batches, layout, options = pool.stored_batches(), problem.layouts[0], problem.options
        if not problem.needs_preprocessor:
            return cls(pool, problem.spaces, layout, None, batches)
        from ..algorithms.encoder.image_training import collect_frames, learn_preprocessor

        preprocessor = problem.reused.inputs.preprocessor if problem.reused else None
        if preprocessor is None:
            request = partial(sample_training, pool, layout)
            batches = collect_frames(request, options.learner.batch_steps, batches)
            setup = [batch for _, batch in batches], problem.layouts, options.learner, options.seed
            learn = partial(
                learn_preprocessor, *setup, lambda row: run.log({"stage": "images", **row})
            )
            preprocessor = run.checkpointer.load_or_compute(PREPROCESSOR, learn)
        assert preprocessor is not None
        first = [(name, preprocessor.reduce(batch)) for name, batch in batches]
        return cls(
            pool, (preprocessor.memory_space, problem.spaces[1]), layout, preprocessor, first
        )

    def sample(self, steps: int, explore: bool = True) -> dict[str, SimilarityBatch]:
        """Return a fresh batch from each live expert."""
        batches = sample_training(self.pool, self.layout, steps, explore)
        preprocessor = self.preprocessor
        return {
            name: preprocessor.reduce(it) if preprocessor else it for name, it in batches.items()
        }

    def attach(self, encoder: Encoder) -> Encoder:
        """Make an encoder that was trained on these batches read the environment's observations."""
        return encoder.with_preprocessor(self.preprocessor)


def sample_training(
    pool: ExpertPool, layout: Layout, steps: int, explore: bool = True
) -> dict[str, SimilarityBatch]:
    """Return a batch from each live expert. With `explore`, it seeks out its rare tasks."""
    shared = steps * EXPERTS_AT_FULL_SIZE // max(len(pool.live), EXPERTS_AT_FULL_SIZE)
    return pool.sample(_within_budget(shared, layout, pool), explore=explore)


def sample_held_out(
    problem: Problem[Any], pool: ExpertPool, seen: Sequence[SimilarityBatch] = ()
) -> HeldOut:
    """Return a batch of random episodes from each expert, to test the encoder on.

    Where those reach a single task, or fewer than in the batches `seen`, it explores instead.
    """
    options, layout = problem.options.learner, problem.layouts[0]
    batches = pool.sample(_within_budget(options.held_out_steps, layout, pool), explore=False)
    most_seen = max((batch.group_count for batch in seen), default=0)
    reached = max((batch.group_count for batch in batches.values()), default=0)
    misses_tasks = reached < most_seen <= MAX_HELD_OUT_TASKS
    single_task = [name for name in pool.live if name in batches and batches[name].group_count < 2]
    if names := pool.live if misses_tasks else single_task:
        explored = pool.sample(_within_budget(options.batch_steps, layout, pool))
        batches |= {name: explored[name] for name in names if name in explored}
    return batches


def _within_budget(steps: int, layout: Layout, pool: ExpertPool) -> int:
    """Return `steps`, or fewer if their frames would take over an eighth of the budget."""
    if not layout.images:
        return steps
    at_learner = layout.width * len(pool.live)
    at_expert = sum(math.prod(image.shape) for image in layout.images) // 4
    return min(steps, MAX_FRAME_BYTES // (8 * max(at_learner, at_expert)), MAX_FRAMES_AT_ONCE)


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
    live, stored = problem.experts.live, problem.experts.stored
    observers = [name for name in live if getattr(live[name], "observes_rewards", False)]
    warnings = evaluation_warnings(evaluations, problem.options.trainer, stored, observers)
    for warning in warnings:
        log.warning("%s", warning)

    reused = read_machines(problem.options.encoder) if problem.reused else []
    machines = [
        replace(reused[index], experts=[*block.experts])
        if index < len(reused)
        else observe_switches(encoder, index, [*seen, *held_out.values()] * block.is_task_machine)
        for index, block in enumerate(encoder.blocks)
    ]
    write_machines(run.path, machines, encoder.inputs.layout.names)
    tested = [held_out[expert.name] for expert in _tested(evaluations)]
    plotted = max(tested, key=lambda batch: batch.group_count, default=None)
    frames = switching_frames(encoder, plotted) if plotted else []
    return TrainedEncoder(encoder, evaluations, machines, plotted, warnings, frames)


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
        unexplained_rewards=trained.unexplained_rewards,
        uses_actions=encoder.uses_actions,
        runners=problem.source.runner_count,
        task_accuracy=min((expert.headline for expert in tested), default=None),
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

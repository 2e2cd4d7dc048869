"""Starting a job's runners and experts, and refusing to resume a job whose code has changed.

A job logs a fingerprint of the code of its environment and of each expert in `metrics.jsonl`.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..core.errors import WayfoldError
from ..core.progress import log
from ..distributed.cluster import Cluster
from ..distributed.expert_pool import ExpertPool, start_expert_pool
from ..distributed.runners import start_runners
from ..distributed.runtime import warn_of_uploads
from ..experts.client import HasReward
from ..experts.expert import Expert
from ..experts.worker import expert_fingerprint
from ..serving.invitations import ServedExpert
from ..storage.run import RunFolder
from ..storage.run_contents import METRICS, result_of
from .problem import JobOptionsT, Problem

_CODE_STAGE = "code"


@contextmanager
def with_runners(problem: Problem[JobOptionsT], cluster: Cluster) -> Iterator[Problem[JobOptionsT]]:
    """Yield the problem with runners to step its environment, if it is to have any."""
    cluster.grow_to(problem.options.runners or 0)
    with start_runners(problem.source, problem.spaces, problem.options.runners) as source:
        yield replace(problem, source=source)


@contextmanager
def start_experts(
    problem: Problem[Any], run: RunFolder, cluster: Cluster, *, skip_after: str
) -> Iterator[ExpertPool]:
    """Start the experts. Past the checkpoint `skip_after`, only the reward expert is needed."""
    experts = {**problem.experts.live, **problem.experts.stored}
    source, required = problem.source, problem.reward_expert
    if run.checkpointer.load(skip_after):
        experts = {required: experts[required]} if required else {}
    warn_of_uploads(experts.values())
    cluster.grow_to(sum(isinstance(expert, Expert | str) for expert in experts.values()))

    def record(row: dict[str, str]) -> None:
        run.log({"stage": "experts", **row})

    with start_expert_pool(experts, source, problem.seed, cluster, record, required) as pool:
        if required and not pool.ask(HasReward(), only=required)[required]:
            if isinstance(experts[required], ServedExpert):
                raise WayfoldError(
                    f"The server of {required} shares no rewards. Its owner must serve an expert "
                    "from Expert.from_reward with `share_rewards=True`. Or leave out `reward_of=`."
                )
            raise WayfoldError(
                f"The expert {required} judges tasks and holds no reward. Give `reward_of=` "
                "one that was made with Expert.from_reward, or leave it out."
            )
        fingerprints = _fingerprints(problem, pool.fingerprints)
        if recorded := _recorded_fingerprints(run):
            _require_same(recorded, fingerprints)
        else:
            run.log({"stage": _CODE_STAGE, "fingerprints": fingerprints})
        yield pool


def refuse_changed_code(problem: Problem[Any], run: RunFolder, cluster: Cluster) -> None:
    """Check a resumed job. Call it before `run.begin`, so that a refusal changes no file."""
    is_resumed = run.checkpointer.files() or result_of(run.path)
    if not (is_resumed and (recorded := _recorded_fingerprints(run))):
        return
    _require_same(recorded, _fingerprints(problem, {}))
    # Only its own process may import an expert that was given by name.
    live = problem.experts.live.items()
    named = {name: expert for name, expert in live if not isinstance(expert, Expert)}
    try:
        with start_expert_pool(named, problem.source, [0], cluster) as pool:
            reported = pool.fingerprints
    except WayfoldError as error:
        # If the job still needs that expert, it will stop when it starts it.
        log.warning("The experts' code could not be checked for changes. %s", error)
    else:
        _require_same(recorded, _fingerprints(problem, reported))


def _fingerprints(problem: Problem[Any], reported: Mapping[str, str]) -> dict[str, str]:
    """Add the environment and the `Expert` objects to what the actors have `reported`.

    Each key is what a message calls that code.
    """
    live = problem.experts.live.items()
    objects = {name: expert_fingerprint(each) for name, each in live if isinstance(each, Expert)}
    experts = {f"the expert {name}": code for name, code in {**reported, **objects}.items()}
    return {"the environment": problem.source.fingerprint, **experts}


def _recorded_fingerprints(run: RunFolder) -> dict[str, str]:
    # `run.logged` would fail on the partial row that a power cut can leave after a checkpoint.
    prefix = json.dumps({"stage": _CODE_STAGE}).removesuffix("}").encode()
    rows = (run.path / METRICS).read_bytes().splitlines()
    return next((json.loads(row)["fingerprints"] for row in rows if row.startswith(prefix)), {})


def _require_same(recorded: Mapping[str, str], current: Mapping[str, str]) -> None:
    if changed := [name for name, code in current.items() if recorded.get(name, code) != code]:
        raise WayfoldError(
            f"Cannot resume: the code of {' and of '.join(changed)} has changed since the job "
            "began. Undo the change, or start afresh with `overwrite=True` in place of "
            "`resume=True`."
        )

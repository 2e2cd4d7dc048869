"""Refusing to resume a job after the code of its environment or of an expert has changed."""

import json
from collections.abc import Mapping
from typing import Any

from ..algorithms.experts.expert import Expert
from ..distributed.cluster import Cluster
from ..distributed.panel import convened
from ..envs.expert_source import expert_fingerprint
from ..errors import WayfoldError
from ..progress import log
from ..storage.run_contents import METRICS, result_of
from ..storage.run_folder import RunFolder
from .problem import Problem

_STAGE = "code"


def refuse_changed_code(problem: Problem[Any], run: RunFolder, cluster: Cluster) -> None:
    """Call it before `run.begin`, so that a refusal leaves the folder as it was."""
    if not (run.memo.files() or result_of(run.path)) or not (recorded := _recorded(run)):
        return
    _compare(recorded, _fingerprints(problem, {}))
    named = {name: one for name, one in problem.roster.live.items() if isinstance(one, str)}
    try:
        with convened(named, problem.source, [0], cluster, needed=[]) as panel:
            found = panel.fingerprints
    except WayfoldError as error:
        # If the job still needs that expert, it will stop when it starts it.
        log.warning("The experts' code could not be checked for changes. %s", error)
    else:
        _compare(recorded, _fingerprints(problem, found))


def record_code(problem: Problem[Any], run: RunFolder, started: Mapping[str, str]) -> None:
    """Log the fingerprints, with those that the `started` experts gave, or hold a job to them."""
    found = _fingerprints(problem, started)
    if recorded := _recorded(run):
        _compare(recorded, found)
    else:
        run.log({"stage": _STAGE, "fingerprints": found})


def _fingerprints(problem: Problem[Any], started: Mapping[str, str]) -> dict[str, str]:
    """By what a message calls each. Only its own process can read a named expert's code."""
    objects = {name: one for name, one in problem.roster.live.items() if isinstance(one, Expert)}
    experts = {**started, **{name: expert_fingerprint(one) for name, one in objects.items()}}
    named = {f"the expert {name}": found for name, found in experts.items()}
    return {"the environment": problem.source.fingerprint, **named}


def _recorded(run: RunFolder) -> dict[str, str]:
    # `run.logged` would fail on the torn row that a power cut can leave after the last checkpoint.
    opening = json.dumps({"stage": _STAGE}).removesuffix("}").encode()
    rows = (run.path / METRICS).read_bytes().splitlines()
    return next((json.loads(row)["fingerprints"] for row in rows if row.startswith(opening)), {})


def _compare(recorded: Mapping[str, str], found: Mapping[str, str]) -> None:
    if changed := [name for name in found if recorded.get(name, found[name]) != found[name]]:
        raise WayfoldError(
            f"Cannot resume: the code of {' and of '.join(changed)} has changed since the job "
            "began. Undo the change, or start afresh with --overwrite in place of --resume."
        )

"""Steps of both `train` and `compare`: learn or reuse the encoder, test it, and report.

These jobs import torch, RLlib and Matplotlib where they first need them. That takes seconds,
and a mistake in the input should be reported before.
"""

from dataclasses import asdict, dataclass
from typing import Any

from ..algorithms.encoder.encoder import Encoder
from ..algorithms.experts.batch import SimilarityBatch
from ..distributed.panel import convened
from ..progress import log
from ..storage.agent_files import write_encoder
from ..storage.run_folder import FinishedRun, RunFolder
from .problem import Problem

EXPERTS_AT_FULL_SIZE = 4


@dataclass(frozen=True)
class Encoding:
    encoder: Encoder
    figures: dict[str, Any]
    """Its part of `result.json`."""
    held_out: SimilarityBatch | None
    """The batch with the most groups, for figure 1."""


def encode(problem: Problem[Any], run: RunFolder) -> Encoding:
    settings = problem.settings
    # A reused encoder must not be tested on the very walks that trained it under this seed.
    seed = [settings.seed, int(problem.reused is not None)]
    with convened(problem.experts, problem.source, seed) as panel:
        from ..algorithms.encoder.findings import Finding, warnings
        from ..algorithms.encoder.learning import learn_encoder

        encoder = problem.reused or learn_encoder(
            lambda steps: panel.ask(min(steps, steps * EXPERTS_AT_FULL_SIZE // len(panel.actors))),
            problem.layouts,
            settings.trainer,
            settings.learner,
            seed=settings.seed,
            record=lambda row: run.log({"stage": "encoder", **row}),
        )
        held_out = panel.ask(settings.learner.held_out_steps, explore=False)
    write_encoder(run.path, encoder)

    findings = [Finding.of(name, encoder, batch) for name, batch in held_out.items()]
    tested = [finding for finding in findings if finding.accuracy is not None]
    figures = {
        "env": problem.source.name,
        "seed": settings.seed,
        "max_episode_steps": problem.source.max_episode_steps,
        "trainer": None if problem.reused else settings.trainer,
        "tasks": encoder.task_count,
        "uses_actions": encoder.uses_actions,
        "task_accuracy": min((finding.accuracy or 0 for finding in tested), default=None),
        "separated": all(finding.separated for finding in tested) if tested else None,
        "experts": [asdict(finding) for finding in findings],
        "warnings": warnings(findings, settings.trainer),
    }
    for warning in figures["warnings"]:
        log.warning("%s", warning)
    richest = max(held_out.values(), key=lambda batch: batch.group_count) if tested else None
    return Encoding(encoder, figures, richest)


def finish(run: RunFolder, encoding: Encoding, figures: dict[str, Any]) -> FinishedRun:
    from ..reports.agent_page import agent_page

    curves = run.logged("encoder"), run.logged("policy")
    return run.finish(figures, agent_page(figures, encoding.encoder, encoding.held_out, *curves))

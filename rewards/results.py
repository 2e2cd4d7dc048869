"""Figures that `train`, `compare` and `sweep` share, for `result.json` and for the terminal."""

from collections.abc import Mapping
from typing import Any

from ..algorithms.control.evaluation import Evaluation


def encoder_summary(figures: Mapping[str, Any]) -> str:
    accuracy = figures["task_accuracy"]
    tested = "not tested" if accuracy is None else f"{accuracy:.1%} held-out task accuracy"
    tasks = " x ".join(str(block["tasks"]) for block in figures.get("blocks", [figures]))
    return f"Encoder: {tasks} tasks, {tested}"


def policy_figures(mean: float, switches: float, optimum: float | None) -> dict[str, Any]:
    """A share of the optimum means something only where that is positive."""
    share = mean / optimum if optimum and optimum > 0 else None
    return {"return": mean, "share_of_optimum": share, "task_switches": switches}


def played_figures(test: Evaluation, optimum: float | None) -> dict[str, Any]:
    return policy_figures(test.mean, float(test.switches.mean()), optimum) | {
        "return_standard_error": test.standard_error,
        "test_episodes": len(test.returns),
    }


def policy_summary(label: str, figures: Mapping[str, Any], optimum: float | None) -> str:
    share = figures["share_of_optimum"]
    beside = "" if optimum is None else f", optimum {optimum:.4g}"
    beside += "" if share is None else f" ({share:.1%})"
    switches = f"{figures['task_switches']:.1f} task switches per episode"
    return f"{label}: return {figures['return']:.4g}{beside}, {switches}"

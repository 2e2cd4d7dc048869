"""Find the hidden state in trajectories without collecting what is private."""

# ruff: noqa: E402
import signal
import sys

# The imports take a third of a second. In the `wayfold` command, a signal that comes meanwhile
# must wait for cli/supervisor.py.
_PROGRAM = getattr(sys.modules["__main__"], "__file__", None)
if sys.platform == "linux" and f"/{_PROGRAM}".endswith("/wayfold"):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import envs as envs  # Registers the environments with Gymnasium.
from .errors import WayfoldError
from .interrupts import interruptible

if TYPE_CHECKING:
    from .algorithms.control.agent import Agent
    from .algorithms.encoder.encoder import Encoder
    from .algorithms.experts.expert import Episode, Expert
    from .algorithms.phmm.model import MovementModel
    from .algorithms.phmm.totals import expected_arrivals
    from .envs.wrapper import TaskAwareObservation
    from .jobs.audit import audit
    from .jobs.compare import compare
    from .jobs.diff import diff
    from .jobs.embed import embed
    from .jobs.export import export
    from .jobs.fit import fit
    from .jobs.flows import flows
    from .jobs.judge import judge
    from .jobs.predict import predict
    from .jobs.summarise import summarise
    from .jobs.sweep import sweep
    from .jobs.train import train
    from .storage.destination_model import DestinationModel
    from .storage.load import load

# Imported on first use, so that `import wayfold` loads neither Ray nor torch.
_MODULE_OF = {
    "Agent": ".algorithms.control.agent",
    "DestinationModel": ".storage.destination_model",
    "Encoder": ".algorithms.encoder.encoder",
    "Episode": ".algorithms.experts.expert",
    "Expert": ".algorithms.experts.expert",
    "MovementModel": ".algorithms.phmm.model",
    "TaskAwareObservation": ".envs.wrapper",
    "audit": ".jobs.audit",
    "compare": ".jobs.compare",
    "diff": ".jobs.diff",
    "embed": ".jobs.embed",
    "expected_arrivals": ".algorithms.phmm.totals",
    "export": ".jobs.export",
    "fit": ".jobs.fit",
    "flows": ".jobs.flows",
    "judge": ".jobs.judge",
    "load": ".storage.load",
    "predict": ".jobs.predict",
    "summarise": ".jobs.summarise",
    "sweep": ".jobs.sweep",
    "train": ".jobs.train",
}

__all__ = [
    "Agent",
    "DestinationModel",
    "Encoder",
    "Episode",
    "Expert",
    "MovementModel",
    "TaskAwareObservation",
    "WayfoldError",
    "audit",
    "compare",
    "diff",
    "embed",
    "expected_arrivals",
    "export",
    "fit",
    "flows",
    "judge",
    "load",
    "predict",
    "summarise",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with interruptible():
        found = getattr(import_module(_MODULE_OF[name], __name__), name)
    if not isinstance(found, type):
        found = interruptible()(found)
        found.__module__ = __name__  # This is where pickle will find it.
    return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return __all__

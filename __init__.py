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
from .core.errors import WayfoldError
from .core.interrupts import interruptible

if TYPE_CHECKING:
    from .algorithms.control.agent import Agent
    from .algorithms.encoder.encoder import Encoder
    from .algorithms.episodes import Episode
    from .algorithms.phmm.arrivals import expected_arrivals
    from .envs.wrappers import TaskAwareObservation, TaskAwareVectorObservation
    from .experts.expert import Expert
    from .loading import load
    from .movement.audit import audit
    from .movement.describe import describe
    from .movement.destination_model import DestinationModel
    from .movement.diff import diff
    from .movement.embed import embed
    from .movement.fit import fit
    from .movement.flows import flows
    from .movement.label import label
    from .movement.model import MovementModel
    from .movement.predict import predict
    from .movement.release import release
    from .movement.summarise import summarise
    from .movement.watch import watch
    from .movement.watcher import Watcher
    from .rewards.compare import compare
    from .rewards.export import export
    from .rewards.judge import judge
    from .rewards.serve import revoke, serve
    from .rewards.sweep import sweep
    from .rewards.train import train

# Imported on first use, so that `import wayfold` loads neither Ray nor torch.
_MODULE_OF = {
    "Agent": ".algorithms.control.agent",
    "DestinationModel": ".movement.destination_model",
    "Encoder": ".algorithms.encoder.encoder",
    "Episode": ".algorithms.episodes",
    "Expert": ".experts.expert",
    "MovementModel": ".movement.model",
    "TaskAwareObservation": ".envs.wrappers",
    "TaskAwareVectorObservation": ".envs.wrappers",
    "Watcher": ".movement.watcher",
    "audit": ".movement.audit",
    "compare": ".rewards.compare",
    "describe": ".movement.describe",
    "diff": ".movement.diff",
    "embed": ".movement.embed",
    "expected_arrivals": ".algorithms.phmm.arrivals",
    "export": ".rewards.export",
    "fit": ".movement.fit",
    "flows": ".movement.flows",
    "judge": ".rewards.judge",
    "label": ".movement.label",
    "load": ".loading",
    "predict": ".movement.predict",
    "release": ".movement.release",
    "revoke": ".rewards.serve",
    "serve": ".rewards.serve",
    "summarise": ".movement.summarise",
    "sweep": ".rewards.sweep",
    "train": ".rewards.train",
    "watch": ".movement.watch",
}

__all__ = [
    "Agent",
    "DestinationModel",
    "Encoder",
    "Episode",
    "Expert",
    "MovementModel",
    "TaskAwareObservation",
    "TaskAwareVectorObservation",
    "Watcher",
    "WayfoldError",
    "audit",
    "compare",
    "describe",
    "diff",
    "embed",
    "expected_arrivals",
    "export",
    "fit",
    "flows",
    "judge",
    "label",
    "load",
    "predict",
    "release",
    "revoke",
    "serve",
    "summarise",
    "sweep",
    "train",
    "watch",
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

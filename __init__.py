"""Find the hidden state in trajectories without collecting what is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import envs as envs  # Registers the environments with Gymnasium.
from .errors import WayfoldError

if TYPE_CHECKING:
    from .algorithms.control.agent import Agent
    from .algorithms.encoder.encoder import Encoder
    from .algorithms.experts.expert import Episode, Expert
    from .algorithms.phmm.model import MovementModel
    from .envs.wrapper import TaskAwareObservation
    from .jobs.compare import compare
    from .jobs.fit import fit
    from .jobs.predict import predict
    from .jobs.summarise import summarise
    from .jobs.train import train
    from .storage.load import load

# Imported on first use, so that `import wayfold` loads neither Ray nor torch.
_MODULE_OF = {
    "Agent": ".algorithms.control.agent",
    "Encoder": ".algorithms.encoder.encoder",
    "Episode": ".algorithms.experts.expert",
    "Expert": ".algorithms.experts.expert",
    "MovementModel": ".algorithms.phmm.model",
    "TaskAwareObservation": ".envs.wrapper",
    "compare": ".jobs.compare",
    "fit": ".jobs.fit",
    "load": ".storage.load",
    "predict": ".jobs.predict",
    "summarise": ".jobs.summarise",
    "train": ".jobs.train",
}

__all__ = [
    "Agent",
    "Encoder",
    "Episode",
    "Expert",
    "MovementModel",
    "TaskAwareObservation",
    "WayfoldError",
    "compare",
    "fit",
    "load",
    "predict",
    "summarise",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name], __name__), name)


def __dir__() -> list[str]:
    return __all__

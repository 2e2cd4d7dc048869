"""Find the hidden state in trajectories without collecting what is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import WayfoldError

if TYPE_CHECKING:
    pass

# Imported on first use, so that `import wayfold` loads neither Ray nor torch.
_MODULE_OF: dict[str, str] = {}

__all__ = [
    "WayfoldError",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name], __name__), name)


def __dir__() -> list[str]:
    return __all__

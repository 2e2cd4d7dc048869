"""wayfold's own values as JSON beside a list of arrays. Unlike a pickle, they can run no code."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any

import numpy as np


def flatten(value: Any, arrays: list[np.ndarray]) -> Any:
    """The JSON for `value`. Its arrays are appended to `arrays`."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic):
        arrays.append(np.ravel(value))
        return {"array": len(arrays) - 1, "shape": value.shape}
    if isinstance(value, np.random.Generator):
        return {"generator": value.bit_generator.state}
    if names := _field_names(kind):
        parts = {name: flatten(getattr(value, name), arrays) for name in names}
        return {"record": [kind.__module__, kind.__name__], "fields": parts}
    if isinstance(value, Mapping):
        return {"pairs": flatten([[*pair] for pair in value.items()], arrays)}
    if isinstance(value, tuple):
        return {"tuple": flatten([*value], arrays)}
    return [flatten(item, arrays) for item in value] if isinstance(value, list) else value


def rebuild(tree: Any, arrays: Sequence[np.ndarray]) -> Any:
    match tree:
        case {"array": at, "shape": shape}:
            return arrays[at].reshape(shape)[()]
        case {"generator": state}:
            generator = np.random.default_rng()
            generator.bit_generator.state = state
            return generator
        case {"record": [module, name], "fields": parts}:
            return _record_type(module, name)(
                **{field: rebuild(part, arrays) for field, part in parts.items()}
            )
        case {"pairs": pairs}:
            return dict(rebuild(pairs, arrays))
        case {"tuple": items}:
            return tuple(rebuild(items, arrays))
        case list():
            return [rebuild(item, arrays) for item in tree]
    return tree


def digest(value: object) -> str:
    arrays: list[np.ndarray] = []
    hashed = hashlib.sha256(json.dumps(flatten(value, arrays)).encode())
    for array in arrays:
        hashed.update(array.data)
    return hashed.hexdigest()


def _field_names(kind: Any) -> Sequence[str]:
    if is_dataclass(kind):
        return [field.name for field in fields(kind)]
    return getattr(kind, "_fields", ())


def _record_type(module: str, name: str) -> Any:
    kind = getattr(import_module(module), name) if module.startswith("wayfold.") else None
    if not (_field_names(kind) and kind.__module__ == module):
        raise TypeError(f"{module}.{name} is no record of wayfold's.")
    return kind

"""Settings for waiting on a cluster and its experts: the `[cluster]` table."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from functools import reduce
from operator import getitem
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .errors import WayfoldError

# Typed settings, merged from defaults, a TOML file and arguments, in that order.

Config: TypeAlias = str | PathLike[str] | Mapping[str, Any] | None
"""A TOML file, or a mapping of the same shape."""


class Options(BaseModel):
    """A frozen group of settings. A field that is itself `Options` is a TOML table."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def resolve(cls, config: Config, arguments: Mapping[str, Any]) -> Self:
        """Lay the arguments that are not None over the config."""
        values = dict(config) if isinstance(config, Mapping) else _read_toml(config)
        values.update({name: value for name, value in arguments.items() if value is not None})
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise WayfoldError("\n".join(map(cls._explain, error.errors()))) from None

    @classmethod
    def fields(cls) -> dict[str, Any]:
        """Every setting's pydantic field, by its dotted name."""
        found: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Options):
                found |= {f"{name}.{key}": inner for key, inner in field.default.fields().items()}
            else:
                found[name] = field
        return found

    def by_name(self) -> dict[str, Any]:
        """Every setting's value as a file would hold it, by its dotted name."""
        values = self.model_dump(mode="json")
        return {name: reduce(getitem, name.split("."), values) for name in self.fields()}

    @classmethod
    def _explain(cls, problem: Any) -> str:
        name = ".".join(str(part) for part in problem["loc"])
        if problem["type"] != "extra_forbidden":
            return f"The setting {name} cannot be {problem['input']!r}. {problem['msg']}."
        known = list(cls.fields())
        leaf = str(problem["loc"][-1])
        misplaced = [other for other in known if other.endswith(f".{leaf}")]
        if close := misplaced or get_close_matches(name, known, n=1):
            return f"Unknown setting {name}. Did you mean {close[0]}?"
        return f"Unknown setting {name}. The settings are: {', '.join(known)}."


def _read_toml(path: str | PathLike[str] | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise WayfoldError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except ValueError as error:
        raise WayfoldError(f"{path} is not TOML in UTF-8: {error}. Mend or resave it.") from None


class ClusterOptions(Options):
    wait: float = Field(default=40, gt=0, le=86_400)
    """Seconds for the cluster to answer, or for a node with a missing resource to join."""
    deadline: float = Field(default=60, gt=0, le=86_400)
    """Seconds that one call of an expert's judge, reward or environment may take."""

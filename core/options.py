"""The one declaration of each option, from which the CLI, Python functions and TOML files come.

An option is a field of an `Options` class, and its docstring is its help. Every field is a key of
the command's TOML file, unless it has `exclude=True`. One that is annotated with `Flag` or
`Argument` is also on the command line and in the signature of the command's Python function.

Messages name an option as Python does, with backticks and an equals sign: "Add `cell=METRES`", or
"Choose another `out=`". The CLI shows those as flags, through `spell_as_flags`.
"""

import inspect
import re
import textwrap
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce, wraps
from itertools import starmap
from operator import attrgetter, getitem
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from .errors import WayfoldError


@dataclass(frozen=True)
class Flag:
    """Makes a field a flag of the command, and a keyword argument of its function."""

    metavar: str | None = None
    """What stands for the value in the help, such as METRES."""
    panel: str | None = None
    """The heading under which the help lists it."""
    positional: bool = False
    """Whether Python also takes it by position."""


@dataclass(frozen=True)
class Argument:
    """Makes a field a positional argument, on the command line and in Python."""

    metavar: str
    variadic: bool = False


Config: TypeAlias = str | PathLike[str] | Mapping[str, Any]
"""A TOML file, or a mapping of the same shape."""
PathName = Annotated[
    str, BeforeValidator(lambda p: str(Path(p)) if p and isinstance(p, str | PathLike) else p)
]
Seed = Annotated[
    int, Flag("N"), Field(ge=0, lt=2**63, description="One seed gives one result on one machine.")
]


class Options(BaseModel):
    """A frozen group of options. A field that is itself `Options` is a TOML table."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """The options of a call, over those in its `config`. None stands for an unset argument."""
        return cls.resolve(arguments.get("config"), arguments)

    @classmethod
    def resolve(cls, config: Config | None, arguments: Mapping[str, Any]) -> Self:
        """Merge the defaults, the config and the arguments that are not None, in that order."""
        values = dict(config) if isinstance(config, Mapping) else _read_toml(config)
        for name in values.keys() & cls.model_fields.keys():
            if cls.model_fields[name].exclude:
                raise WayfoldError(f"`{name}=` cannot be set in a config file. Give it directly.")
        values.update({name: value for name, value in arguments.items() if value is not None})
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise WayfoldError("\n".join(map(cls._explain, error.errors()))) from None

    @classmethod
    def file_fields(cls) -> dict[str, FieldInfo]:
        """The fields that a TOML file may set, by dotted name."""
        found: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Options):
                inner = field.default.file_fields()
                found |= {f"{name}.{key}": inner[key] for key in inner}
            elif not field.exclude:
                found[name] = field
        return found

    def file_values(self) -> dict[str, Any]:
        """The values as a TOML file would hold them, by dotted name."""
        values = self.model_dump(mode="json")
        return {name: reduce(getitem, name.split("."), values) for name in self.file_fields()}

    @classmethod
    def parameters(cls) -> list[tuple[str, FieldInfo, Flag | Argument]]:
        """The fields that are marked as a `Flag` or an `Argument`."""
        return [
            (name, field, mark)
            for name, field in cls.model_fields.items()
            for mark in field.metadata
            if isinstance(mark, Flag | Argument)
        ]

    @classmethod
    def _explain(cls, problem: Any) -> str:
        name = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "missing":
            return f"`{name}=` is missing. Give it."
        if problem["type"] != "extra_forbidden":
            return f"The setting {name} cannot be {problem['input']!r}. {problem['msg']}."
        known = list(cls.file_fields())
        misplaced = [other for other in known if other.endswith(f".{problem['loc'][-1]}")]
        if close := misplaced or get_close_matches(name, known, n=1):
            return f"Unknown setting {name}. Did you mean {close[0]}?"
        return f"Unknown setting {name}. The settings are: {', '.join(known)}."


class ConfigOptions(Options):
    config: Annotated[Any, Flag("FILE.toml")] = Field(None, exclude=True)
    """More settings, as a TOML file or, in Python, a dict. The other arguments win over it."""


class ClusterOptions(Options):
    """The `[cluster]` table: how long to wait for a cluster and for the user's code."""

    wait: float = Field(default=40, gt=0, le=86_400)
    """Seconds for the cluster to answer, or for a node with a missing resource to join."""
    deadline: float = Field(default=60, gt=0, le=86_400)
    """Seconds that one call of an expert's judge, reward or environment may take."""


OptionsT = TypeVar("OptionsT", bound=Options)
ResultT = TypeVar("ResultT")


def command(
    declared: type[OptionsT],
) -> Callable[[Callable[[OptionsT], ResultT]], Callable[..., ResultT]]:
    """Turn a function of an options object into a public function with an argument per option.

    The "Parameters" section of its docstring is written from the options' own docstrings.
    """

    def decorate(run: Callable[[OptionsT], ResultT]) -> Callable[..., ResultT]:
        parameters = sorted(starmap(_parameter, declared.parameters()), key=attrgetter("kind"))
        by_position = inspect.Signature([p for p in parameters if p.kind != p.KEYWORD_ONLY])

        @wraps(run)
        def call(*positional: Any, **named: Any) -> ResultT:
            bound = by_position.bind_partial(*positional).arguments
            if twice := bound.keys() & named.keys():
                raise TypeError(f"{run.__name__}() got multiple values for {twice.pop()!r}")
            from .display import shown_in_notebooks  # It imports rich, which is slow.

            with shown_in_notebooks():
                return run(declared.from_arguments(bound | named))

        signature = inspect.signature(run).replace(parameters=parameters)
        vars(call)["__signature__"] = signature
        opening, *rest = re.split(r"\n\n(?=Returns\n-)", inspect.getdoc(run) or "", maxsplit=1)
        entries = numpydoc_entries({p.name: declared.model_fields[p.name] for p in parameters})
        call.__doc__ = "\n\n".join([opening, f"Parameters\n----------\n{entries}", *rest])
        return call

    return decorate


def help_text(field: FieldInfo) -> str:
    """The field's docstring on one line, with its default if that is a number or a name."""
    default = f" Default: {field.default}." if type(field.default) in (int, float, str) else ""
    return " ".join((field.description or "").split()) + default


def numpydoc_entries(fields: Mapping[str, FieldInfo]) -> str:
    """Each field's name and help, as the body of a docstring's "Parameters" section."""
    return "\n".join(
        f"{name}\n{textwrap.indent(textwrap.fill(help_text(field), 92), '    ')}"
        for name, field in fields.items()
    )


def spell_as_flags(text: str) -> str:
    """Rewrite the options that a message names from Python's spelling to the command line's."""

    def as_flag(found: re.Match[str]) -> str:
        words = [] if found[2] == "True" else re.sub(r"^['(]|[')]$|,(?= )", "", found[2]).split()
        return " ".join(["--" + found[1].rstrip("_").replace("_", "-"), *words])

    return re.sub(r"`([a-z][a-z_]*)=([^`]*)`", as_flag, text)


def _parameter(name: str, field: FieldInfo, mark: Flag | Argument) -> inspect.Parameter:
    if isinstance(mark, Argument) and mark.variadic:
        return inspect.Parameter(name, inspect.Parameter.VAR_POSITIONAL)
    if isinstance(mark, Argument) and field.is_required():
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    if isinstance(mark, Argument) or mark.positional:
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    default = inspect.Parameter.empty if field.is_required() else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)


def _read_toml(path: str | PathLike[str] | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise WayfoldError(f"Cannot read {path}: {error.strerror}. Check `config=`.") from None
    except ValueError as error:
        raise WayfoldError(f"{path} is not TOML in UTF-8: {error}. Mend or resave it.") from None

"""The table of commands, and each one's arguments and flags, made from its option class."""

import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from ..core.options import Argument, Flag, Options, help_text, spell_as_flags
from ..movement import options as movement
from ..rewards import options as rewards
from ..storage.options import TableOptions

COMMANDS: dict[str, tuple[type[Options], str]] = {
    "train": (rewards.TrainOptions, "rewards.train:train"),
    "compare": (rewards.CompareOptions, "rewards.compare:compare"),
    "sweep": (rewards.SweepOptions, "rewards.sweep:sweep"),
    "judge": (rewards.JudgeOptions, "rewards.judge:judge"),
    "serve": (rewards.ServeOptions, "rewards.serve:serve_until_stopped"),
    "revoke": (rewards.RevokeOptions, "rewards.serve:revoke"),
    "export": (rewards.ExportOptions, "rewards.export:export"),
    "summarise": (movement.SummariseOptions, "movement.summarise:summarise_to_file"),
    "describe": (movement.DescribeOptions, "movement.describe:describe"),
    "audit": (movement.AuditOptions, "movement.audit:audit"),
    "fit": (movement.FitOptions, "movement.fit:fit"),
    "embed": (movement.EmbedOptions, "movement.embed:embed"),
    "predict": (movement.PredictOptions, "movement.predict:predict"),
    "label": (movement.LabelOptions, "movement.label:label"),
    "watch": (movement.WatchOptions, "movement.watch:watch"),
    "flows": (movement.FlowsOptions, "movement.flows:flows"),
    "diff": (movement.DiffOptions, "movement.diff:diff"),
    "release": (movement.ReleaseOptions, "movement.release:release"),
}
"""Each one's options and function. The function is imported when it runs, to keep --help quick."""

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"wayfold {version('wayfold')}")
        raise typer.Exit


@app.callback()
def _program(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find the hidden state in trajectories without collecting what is private."""


def _typer_command(declared: type[Options], function: str) -> Callable[..., None]:
    def run(**given: Any) -> None:
        module, name = function.split(":")
        # An absent flag must not override the config file, so it is left out.
        given = {key: value for key, value in given.items() if value not in (None, [])}
        getattr(import_module(f"wayfold.{module}"), name)(**given)

    parameters = [_parameter(declared, *marked) for marked in declared.parameters()]
    parameters.sort(key=lambda parameter: parameter.default is None)  # The required ones first.
    vars(run)["__signature__"] = inspect.Signature(parameters)
    return run


def _parameter(
    declared: type[Options], name: str, field: FieldInfo, mark: Flag | Argument
) -> inspect.Parameter:
    kind, choices = _command_line_type(field.annotation)
    text = spell_as_flags(help_text(field))
    if isinstance(mark, Argument):
        shown = typer.Argument(metavar=mark.metavar, help=text)
    else:
        shown = typer.Option(
            spell_as_flags(f"`{name}=`"),
            metavar=mark.metavar or choices,
            help=text + " Repeat the flag for more." * (kind == list[str]),
            rich_help_panel=mark.panel,
        )
    # Python returns a table, so only there is the output file optional.
    is_table = name == "out" and issubclass(declared, TableOptions)
    default = inspect.Parameter.empty if field.is_required() or is_table else None
    annotation = Annotated[kind | None, shown]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _command_line_type(annotation: Any) -> tuple[Any, str | None]:
    """The type that Typer parses a value as, and its choices. The option class checks the rest."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return _command_line_type(next(kind for kind in arguments if kind is not NoneType))
    if origin is Literal:
        return str, "|".join(arguments)
    if origin is list or ... in arguments:
        return list[str], None
    return annotation if origin is tuple or annotation in (bool, int, float) else str, None


for _name, (_options, _function) in COMMANDS.items():
    app.command(_name, help=_options.__doc__)(_typer_command(_options, _function))

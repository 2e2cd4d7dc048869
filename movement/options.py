"""The options of each movement command. The first line of a class's docstring is its help."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PlainSerializer

from ..algorithms.destinations.options import DestinationOptions
from ..algorithms.phmm.options import PhmmOptions
from ..core.options import Argument, ConfigOptions, Flag, Options, PathName, Seed
from ..storage.options import JobOptions, RunOptions, TableOptions
from ..tracks.options import (
    Bounds,
    JoinOptions,
    KeyOptions,
    Names,
    ReadOptions,
    SharingOptions,
    StopOptions,
    SummaryOptions,
    TripOptions,
    ZoneSource,
)

DEFAULT_DELTA = 1e-7  # of a release. It cannot depend on the number of people, which is private.
Epsilon = Annotated[float, Field(ge=0.001, le=1000)]


def _flattened(sources: Any) -> list[Any]:
    """Sources may be given one by one, or in lists."""
    if not isinstance(sources, list | tuple):
        return [sources]
    return [source for given in sources for source in _flattened(given)]


def _file_names(sources: Sequence[Any]) -> list[str]:
    """What `config.toml` records. Tables in memory have no name."""
    are_files = all(isinstance(source, str | PathLike) for source in sources)
    return [str(Path(source)) for source in sources] if are_files else []


Sources = Annotated[list[Any], BeforeValidator(_flattened), PlainSerializer(_file_names)]
"""Files, Arrow tables or data frames."""
Channel = Annotated[str, BeforeValidator(lambda it: str(it) if isinstance(it, PathLike) else it)]
"""A file, a standard stream, or a topic's URL."""


class DrawingOptions(Options):
    floor_plan: Annotated[Names, Flag("IMAGE", "Maps")] = ()
    """An image to draw under the maps, or FLOOR=IMAGE for each floor."""
    plan_bounds: Annotated[Bounds | None, Flag("W S E N", "Maps")] = None
    """That image's west, south, east and north edges, in the tracks' coordinates."""


class SummariseOptions(ConfigOptions, TableOptions, SummaryOptions, SharingOptions):
    """Turn raw tracks into visits, which keep no coordinate and no clock time."""

    inputs: Annotated[Sources, Argument("FILE...", variadic=True)] = Field([], exclude=True)
    """Raw tracks: CSV, Parquet, GPX or PeTrack files or, in Python, data frames."""
    min_tracks: Annotated[int, Flag("K", "Visits")] = Field(5, ge=1)
    """With `places=True`, save where a place is only if this many people stay there."""


class DescribeOptions(
    ConfigOptions, RunOptions, SummaryOptions, StopOptions, DrawingOptions, SharingOptions
):
    """Say how long people stay, when they come and which way they go."""

    inputs: Annotated[Sources, Argument("FILE...", variadic=True)] = Field([])
    """Raw tracks, which give exact lengths and the hours of the day, or visits."""
    by: Annotated[str | None, Flag("COLUMN")] = None
    """Split every figure by this column or, for raw tracks, by weekday, hour or date."""


class AuditOptions(ConfigOptions, RunOptions, SummaryOptions, SharingOptions):
    """Attack the visits that summarise would make, and recommend cells and features."""

    inputs: Annotated[Sources, Argument("FILE...", variadic=True)] = Field([])
    """Raw tracks, as files or, in Python, data frames."""
    epsilon: Annotated[Epsilon | None, Flag("E")] = None
    """Also attack a private release with this epsilon. No seed repeats that attack."""
    seed: Seed = 0


class MovementModelOptions(SharingOptions, StopOptions, PhmmOptions):
    """The options of `wayfold fit` that decide the model."""


class FitOptions(JobOptions, SummaryOptions, DrawingOptions, MovementModelOptions):
    """Find journey types and movement patterns, and learn to forecast the next cell."""

    inputs: Annotated[Sources, Argument("FILE...", variadic=True)] = Field([])
    """Visits or, with `cell=`, `zones=`, `grid=` or `zone_column=`, raw tracks."""
    examples: Annotated[bool, Flag()] = False
    """Draw pieces of real paths in the report, which makes the run personal."""
    at_once: int | None = Field(None, ge=1)
    """How many chains may run at a time. Default: one for each free processor."""


class EmbedOptions(JobOptions, TripOptions, SharingOptions):
    """Learn where trips are heading, from raw tracks or from visits alone."""

    inputs: Annotated[Sources, Argument("FILE...", variadic=True)] = Field([])
    """Raw tracks, or visits. All must be of one kind."""
    seed: Seed = 0
    experts: int | None = Field(None, ge=1, le=64)
    """How many actors share the tracks. Default: one for each file, from 2 to 4."""
    held_out: float = Field(0.2, ge=0, le=0.5)
    """The share of tracks that score the model, before it learns from them too."""
    max_steps: int = Field(200_000, ge=100)
    """With more steps than this, the encoder learns from a random sample of the tracks."""
    learner: DestinationOptions = DestinationOptions()


class PredictOptions(TableOptions, ReadOptions):
    """Forecast next cells, arrivals or destinations, using the past alone."""

    run: Annotated[PathName, Argument("RUN")]
    """The folder of a fit or embed run."""
    visits: Annotated[Any, Argument("FILE")]
    """Visits, or raw tracks. Those are summarised as the run's were, and keep their ids."""
    horizon: Annotated[int, Flag("N")] = 1
    """Forecast up to this many visits ahead."""
    reach: Annotated[Names | None, Flag("CELL")] = None
    """Forecast arrivals at these cells, which may be patterns such as 'till*'."""
    within: Annotated[float | None, Flag("SECONDS")] = None
    """Count an arrival only this many seconds after a visit's end, or sooner."""


class LabelOptions(TableOptions, ReadOptions):
    """Give each visit its pattern, and each track its journey type."""

    run: Annotated[PathName, Argument("RUN")]
    """The folder of a fit run."""
    visits: Annotated[Any, Argument("VISITS")]
    """Visits, or raw tracks. Those are summarised as the run's were, and keep their ids."""


class WatcherOptions(KeyOptions, JoinOptions):
    reach: Annotated[Names | None, Flag("CELL")] = None
    """Say how many will arrive at these cells, which may be patterns such as 'till*'."""
    within: Annotated[float | None, Flag("SECONDS")] = None
    """Count the arrivals of the next so many seconds."""
    every: Annotated[float, Flag("SECONDS")] = Field(5, ge=0.1, le=86_400)
    """Report the occupancy this often."""
    lag: Annotated[float, Flag("SECONDS")] = Field(3, ge=0, le=3600)
    """A fix that is up to this late is put in its place. Visits wait for as long."""
    silence: Annotated[float | None, Flag("SECONDS")] = Field(None, gt=0)
    """A track ends after this long without a fix. Default: the grid's gap, or 12 hours for GPS."""


class WatchOptions(ConfigOptions, SharingOptions, WatcherOptions):
    """Turn live fixes into visits and forecasts, and store no coordinate."""

    run: Annotated[PathName, Argument("RUN")] = Field(exclude=True)
    """The folder of a fit run or, for visits without forecasts, a visits file with the grid."""
    from_: Annotated[Channel, Flag("SOURCE")] = "-"
    """A file of JSON lines, - for standard input, mqtt://HOST:PORT/TOPIC, or mqtts:// for TLS."""
    to: Annotated[Channel, Flag("SINK")] = "-"
    """The same for the visits and the occupancy. They are personal."""
    out: Annotated[PathName | None, Flag("FOLDER")] = None
    """Also write the visits to this folder, in a file for each hour."""
    occupancy: Annotated[Channel | None, Flag("SINK")] = None
    """Also write the occupancy here, for storing and sharing, without its small counts."""
    ca_file: Annotated[PathName | None, Flag("FILE.pem", "MQTT")] = None
    """The certificates to trust for mqtts://. Default: the system's."""
    client_id: Annotated[str | None, Flag("NAME", "MQTT")] = None
    """The broker keeps fixes for this name while it is away. Default: one for these options."""


class FlowsOptions(TableOptions, StopOptions, SharingOptions):
    """Count where people go after a place."""

    inputs: Annotated[Sources, Argument("VISITS...", variadic=True)] = Field([])
    """Visits, from summarise or of your own."""
    after: Annotated[Names, Flag("CELL")]
    """The cells that make up the place. They may be patterns such as 'till*'."""
    skip: Annotated[Names, Flag("CELL", "Stops")] = ()
    """Pass over these cells, such as elsewhere."""
    min_stay: Annotated[NonNegativeFloat, Flag("SECONDS", "Stops")] = 0
    """Count only longer stays, at the place and after it. Shorter visits are skipped."""
    min_next_stay: Annotated[NonNegativeFloat | None, Flag("SECONDS", "Stops")] = None
    """Another such limit for the stays after the place."""


class DiffOptions(
    ConfigOptions, RunOptions, SummaryOptions, StopOptions, DrawingOptions, SharingOptions
):
    """Say what changed between two periods or layouts, in journeys, reach, dwell and flows."""

    before: Annotated[Any, Argument("BEFORE")] = Field(None, exclude=True)
    """The raw tracks or the visits of the earlier period."""
    after: Annotated[Any, Argument("AFTER")] = Field(None, exclude=True)
    """The same of the later period."""
    zones_after: Annotated[ZoneSource, Flag("GEOJSON|CSV", "Visits")] = None
    """The zones of the later period's raw tracks, if the layout has changed."""
    inputs: Sources = Field([])
    """Both periods, as a config file names them."""
    confidence: Annotated[float, Flag("P")] = Field(0.99, ge=0.5, le=0.999)
    """The probability that all the intervals hold at once."""
    seed: Seed = 0


class ReleaseOptions(ConfigOptions, RunOptions, DrawingOptions):
    """Make counts and synthetic visits that are safe to publish, with differential privacy."""

    # `config.toml` is published, so what is about the input and its other releases is excluded.
    inputs: Annotated[Sources, Argument("VISITS...", variadic=True)] = Field([], exclude=True)
    """Visits, from summarise or of your own. With a `person` column, people are protected."""
    epsilon: Annotated[Epsilon, Flag("E")]
    """How much the release may tell about one person. 1 is usual, and less is more private."""
    delta: Annotated[float, Flag("D")] = Field(DEFAULT_DELTA, ge=1e-12, le=1e-3)
    """The slack in that guarantee. Keep it well under one in the number of people."""
    unit: Annotated[Literal["person", "track"] | None, Flag()] = None
    """What is protected. Default: a person if the visits name one, and else a track."""
    cells: Annotated[Names, Flag("CELL")] = ()
    """A public list of the cells to release. Default: your zones, or a private selection."""
    budget: Annotated[float | None, Flag("E")] = Field(None, gt=0, exclude=True)
    """Refuse to let all the releases of these visits add up to more epsilon. It is remembered."""
    budget_record: Annotated[PathName | None, Flag("FILE.json")] = Field(None, exclude=True)
    """The record that adds them up. Default: one beside each visits file."""

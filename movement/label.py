"""`wayfold label`: each visit's pattern and each track's journey type, from a `fit` run.

It runs without Ray. `MovementModel.label` calls the same `label_table`.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..algorithms.phmm.journeys import label_journeys
from ..algorithms.phmm.patterns import label_patterns, ways_out
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import report_result
from ..tracks.options import ReadOptions
from ..tracks.readers.base import Source
from ..tracks.stops import StopRule, find_stops
from ..tracks.table_files import check_table_path, write_table
from ..tracks.visits import Visits
from .forecaster import Forecaster
from .model_file import read_fit
from .model_input import read_visits_for_model
from .options import LabelOptions

COLUMNS = ("track_id", "step", "pattern", "probability", "journey")


@command(LabelOptions)
def label(options: LabelOptions) -> pa.Table:
    """Give each visit its pattern, and each track its journey type, as a fit's report numbers them.

    A label uses the whole track, and so also what came after the visit.

    Returns
    -------
    pyarrow.Table
        A row for each visit, with `track_id`, `step`, `pattern` (from 1), the `probability` of
        that pattern, and `journey` (from 1, the same for a whole track).

    Examples
    --------
    >>> from wayfold.envs.store import simulate_store
    >>> visits = wayfold.summarise(simulate_store(12, rate=1), cell=20)
    >>> run = wayfold.MovementModel(chains=1, sweeps=4).fit(visits).save("runs/store")
    >>> wayfold.label(run, visits).column_names
    ['track_id', 'step', 'pattern', 'probability', 'journey']
    """
    forecaster, out, path = Forecaster(read_fit(options.run)), options.out, None
    if out is not None:
        path = check_table_path(out, COLUMNS, [options.visits], overwrite=options.overwrite)
    table = label_table(forecaster, options.visits, options)
    if path:
        write_table(path, table, personal=True)
        report_result(f"Wrote the labels of {len(table):,} visits to {path}.")
    return table


def label_table(forecaster: Forecaster, source: Source, read_options: ReadOptions) -> pa.Table:
    """Read visits or raw tracks, and label them. A visit that is passed over has no pattern."""
    model = forecaster.model
    if (labeller := model.labeller) is None:
        raise WayfoldError(
            "An earlier version fitted this run, and kept nothing to label visits with. "
            "Fit the visits again."
        )
    given = read_visits_for_model(source, model.spec, model.features, read_options)
    visits, stop_of_visit = forecaster.stops(given)
    raw, (names, cells) = forecaster.sequences(visits), visits.numbered_cells()
    scaled = replace(raw, features=model.scaling.apply(raw.features))
    ways = ways_out(cells, raw.steps, names.to_pylist())
    patterns, probabilities = label_patterns(
        labeller.patterns, model.posterior, scaled, model.scaling.blur, ways
    )
    is_stop = mark_stops(visits, labeller.stop_rule)
    journeys = label_journeys(labeller.journeys, raw, is_stop)

    is_kept, tracks = stop_of_visit >= 0, given.tracks
    of_track = np.zeros(tracks[-1] + 1, np.int64)
    of_track[tracks[is_kept]] = 1 + journeys[raw.tracks[stop_of_visit[is_kept]]]
    columns = [
        pa.array(1 + patterns[stop_of_visit], mask=~is_kept),
        pa.array(probabilities[stop_of_visit], mask=~is_kept),
        pa.array(of_track[tracks], mask=of_track[tracks] == 0),
    ]
    return pa.table([*given.table.columns[:2], *columns], names=COLUMNS)


def mark_stops(visits: Visits, rule: StopRule) -> NDArray[np.bool_]:
    """Return whether each visit is a stop or part of one. A flicker to another cell is not."""
    stops, stop_of_visit = find_stops(visits, rule)
    cell_of_stop = stops.table["cell"].take(pa.array(stop_of_visit, mask=stop_of_visit < 0))
    return pc.equal(cell_of_stop, visits.table["cell"]).fill_null(False).to_numpy()

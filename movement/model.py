"""`MovementModel`: the partially hidden Markov model as an estimator that works in memory.

Its methods call the code of `wayfold fit`, `predict` and `label`. They import that code when they
are called, so that loading a model to filter tracks needs neither scikit-learn nor Matplotlib.
"""

import inspect
import tomllib
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..algorithms.cells import Cell, CellSelection
from ..core.errors import WayfoldError
from ..core.interrupts import interruptible
from ..core.options import numpydoc_entries
from ..storage.run_contents import CONFIG
from ..tracks.options import ReadOptions
from .forecaster import Forecaster, TrackFilter
from .model_file import read_fit
from .options import FitOptions, MovementModelOptions

if TYPE_CHECKING:
    from ..tracks.readers.base import Source
    from .fit_result import FitResult


class MovementModel:
    """Journey types, patterns and forecasts of the next cell, fitted in this process without Ray.

    For one seed it is exactly the model of `wayfold fit`, and it hides the same things.
    `wayfold.load` returns one for a `fit` run.

    Parameters
    ----------
    {options}

    Examples
    --------
    >>> from wayfold.envs.store import simulate_store
    >>> visits = wayfold.summarise(simulate_store(12), cell=20)
    >>> model = wayfold.MovementModel(order=2, chains=1, sweeps=4).fit(visits)
    >>> len(model.predict(visits, horizon=3)) == 3 * len(visits)
    True
    >>> run = model.save("runs/store")
    >>> wayfold.load("runs/store").cells == model.cells
    True
    """

    def __init__(self, **options: Any) -> None:
        self.options = MovementModelOptions.resolve(None, options)
        self._forecaster: Forecaster | None = None
        self._save: Callable[[FitOptions], FitResult] | None = None

    def __repr__(self) -> str:
        changed = self.options.model_dump(exclude_defaults=True)
        return f"MovementModel({', '.join(f'{name}={value}' for name, value in changed.items())})"

    @property
    def cells(self) -> tuple[Cell, ...]:
        """The cells that the fitted model names. Those with too few people are left out."""
        return self._fitted().model.cells

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the features that the model was fitted to."""
        return self._fitted().model.features

    @interruptible()
    def fit(self, visits: "Source | Sequence[Source]") -> Self:
        """Fit the model, in place of any earlier fit. The chains run one after another.

        The object keeps the visits, since `save` draws its report from them. So share the saved
        folder, and not this object.

        Parameters
        ----------
        visits
            A pandas or Polars data frame, an Arrow table or a file, or a list of those. It has the
            columns `track_id`, `step` and `cell`. A `person` column says whose each track is, and
            every other numeric column is a feature. `wayfold.summarise` makes one from raw tracks.

        Returns
        -------
        MovementModel
            This model.

        Examples
        --------
        >>> import pyarrow as pa
        >>> visits = pa.table({"track_id": [7] * 20, "step": range(20), "cell": ["a", "b"] * 10})
        >>> wayfold.MovementModel(chains=1, sweeps=4).fit(visits).cells
        ('a', 'b')
        """
        from ..algorithms.phmm.chains import InProcessRunner
        from ..algorithms.phmm.compiling import compiling_sampler
        from ..algorithms.phmm.training import fit_phmm
        from .fit_steps import fitted_model, prepare_fit, read_visits_to_fit, save_run

        sources = visits if isinstance(visits, list | tuple) else [visits]
        prepared = prepare_fit(read_visits_to_fit(sources), self.options)
        metrics: list[dict[str, Any]] = []
        runner = nullcontext(InProcessRunner())
        with compiling_sampler():
            fitted = fit_phmm(prepared.data, self.options, runner, metrics.append)
        self._forecaster = Forecaster(fitted_model(prepared, fitted))
        self._save = partial(save_run, prepared, fitted, metrics)
        return self

    @interruptible()
    def predict(
        self,
        visits: "Source",
        *,
        horizon: int = 1,
        reach: CellSelection | None = None,
        within: float | None = None,
        **read_options: Any,
    ) -> Any:
        """Forecast from each visit, using only that visit and the earlier ones of its track.

        If the model was fitted to people who return, it also uses that `person`'s earlier tracks.

        Parameters
        ----------
        visits
            Visits as for `fit`. If the model has a grid, they may also be raw tracks.
        horizon
            Forecast the cell up to this many visits ahead, at most 50.
        reach
            Forecast arrivals at these cells instead: a cell, a pattern such as `"till*"`, or a
            list of those. The model needs the feature `log_dwell`.
        within
            Count an arrival only this many seconds after a visit's end, or sooner.
        **read_options
            How to read raw tracks, such as `time_column`, as for `wayfold.predict`.

        Returns
        -------
        data frame
            The rows and columns of `wayfold.predict`, in order of track and step. It is of the
            same kind as `visits`, with the same type of `track_id`. A file gives an Arrow table.

        Examples
        --------
        >>> import pandas as pd
        >>> visits = pd.DataFrame({"track_id": 7, "step": range(20), "cell": ["a", "b"] * 10})
        >>> model = wayfold.MovementModel(chains=1, sweeps=4).fit(visits)
        >>> model.predict(visits[:1], horizon=2).drop(columns="probability")
           track_id  step  horizon next_cell
        0         7     0        1         b
        1         7     0        2         a
        """
        from .model_input import as_frame_like
        from .predict import check_request, forecast_table

        forecaster, options = self._fitted(), ReadOptions.resolve(None, read_options)
        check_request(horizon, reach, within)
        table = forecast_table(forecaster, visits, options, horizon, reach, within)
        return as_frame_like(table, visits)

    @interruptible()
    def label(self, visits: "Source", **read_options: Any) -> Any:
        """Give each visit its pattern, and each track its journey type.

        Parameters
        ----------
        visits
            Visits as for `fit`. If the model has a grid, they may also be raw tracks.
        **read_options
            How to read raw tracks, such as `time_column`, as for `wayfold.label`.

        Returns
        -------
        data frame
            The rows and columns of `wayfold.label`, in the same kind of table as from `predict`.

        Examples
        --------
        >>> import pandas as pd
        >>> routes = [["door", "bread", "till"]] * 15 + [["door", "toys", "cafe"]] * 10
        >>> rows = [(i, *visit) for i, route in enumerate(routes) for visit in enumerate(route)]
        >>> visits = pd.DataFrame(rows, columns=["track_id", "step", "cell"])
        >>> labels = wayfold.MovementModel(chains=1, sweeps=4).fit(visits).label(visits)
        >>> labels.groupby("journey").track_id.nunique().to_dict()
        {1: 15, 2: 10}
        """
        from .label import label_table
        from .model_input import as_frame_like

        table = label_table(self._fitted(), visits, ReadOptions.resolve(None, read_options))
        return as_frame_like(table, visits)

    def filter(self) -> TrackFilter:
        """Make a filter that follows one new track, a visit at a time.

        Returns
        -------
        TrackFilter
            Its `update` takes in a finished visit, `forecast` gives the next cells, and `arrival`
            gives the probability of reaching a place in time. `new_track` goes on to the same
            person's next track.

        Examples
        --------
        >>> import pandas as pd
        >>> visits = pd.DataFrame({"track_id": 7, "step": range(60), "cell": ["a", "b"] * 30})
        >>> model = wayfold.MovementModel(chains=1, sweeps=4).fit(visits.assign(log_dwell=2.0))
        >>> track = model.filter()
        >>> track.update({"cell": "a", "log_dwell": 2.0})
        >>> next(iter(track.forecast(horizon=1)))
        'b'
        >>> track.arrival("a", within=60) > 0.5
        True
        """
        return TrackFilter(self._fitted())

    @interruptible()
    def save(self, out: str | PathLike[str], *, overwrite: bool = False) -> "FitResult":
        """Write the run folder that `wayfold fit` would have written, with its report.

        If the people are too few to hide anyone, only the folder's owner can read it.

        Parameters
        ----------
        out
            The folder. `wayfold.load` and `wayfold predict` open it.
        overwrite
            Replace the run in that folder. Without it, a folder that is not empty is refused.

        Returns
        -------
        FitResult
            The patterns and the held-out scores, as `wayfold.fit` returns them.

        Examples
        --------
        >>> import pyarrow as pa
        >>> visits = pa.table({"track_id": [7] * 20, "step": range(20), "cell": ["a", "b"] * 10})
        >>> wayfold.MovementModel(chains=1, sweeps=4).fit(visits).save("runs/one").personal
        True
        """
        self._fitted()
        if self._save is None:
            raise WayfoldError("This model was loaded from a run folder. Copy that folder instead.")
        arguments = {**self.options.model_dump(), "out": out, "overwrite": overwrite}
        return self._save(FitOptions.resolve(None, arguments))

    @classmethod
    def load(cls, run: str | PathLike[str]) -> Self:
        """Open the model of a run, as `wayfold.load` does.

        Parameters
        ----------
        run
            A folder that `wayfold fit` or `save` wrote.
        """
        forecaster, model = Forecaster(read_fit(run)), cls()
        model._forecaster = forecaster
        with suppress(OSError, ValueError):  # Forecasts need no options, so the file may be absent.
            stored = tomllib.loads((Path(run) / CONFIG).read_text(encoding="utf-8"))
            own = {name: stored.get(name) for name in MovementModelOptions.model_fields}
            model.options = MovementModelOptions.resolve(None, own)
        return model

    def _fitted(self) -> Forecaster:
        if self._forecaster is None:
            raise WayfoldError(
                "This model is not fitted. Call its `fit` first, or open a run with `wayfold.load`."
            )
        return self._forecaster


# The options are explained where they are declared.
_FIELDS = MovementModelOptions.model_fields
_OPTIONS_HELP = numpydoc_entries(_FIELDS)
MovementModel.__doc__ = (inspect.getdoc(MovementModel) or "").format(options=_OPTIONS_HELP)

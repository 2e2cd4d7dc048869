"""Square cells. `x3y-2` is the cell whose corner is at 3 and -2 times the side."""

from collections.abc import Sequence
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from ..errors import WayfoldError
from ..settings import Settings
from .window import Box

MAX_CELLS = 2_000_000
_SPAN = 1 << 32  # a cell's code is its column times this, plus its row


class Grid(Settings):
    kind: Literal["grid"] = "grid"
    side: PositiveFloat

    def locate(self, x: NDArray, y: NDArray, floor: NDArray, floors: Sequence[str]) -> NDArray:
        """Each point's code. A point on a border is in the cell above or to the right."""
        column, row = np.floor(x / self.side), np.floor(y / self.side)
        return column.astype(np.int64) * _SPAN + row.astype(np.int64)

    def name(self, code: int) -> str:
        column, row = divmod(code + _SPAN // 2, _SPAN)
        return f"x{column}y{row - _SPAN // 2}"

    def frames(self, codes: NDArray) -> NDArray:
        """(N, 3): the x and y of each cell's corner, and its size."""
        column, row = np.divmod(codes + _SPAN // 2, _SPAN)
        return np.column_stack([column, row - _SPAN // 2, np.ones(len(codes))]) * self.side

    @property
    def scale(self) -> float:
        return self.side

    def check_suits(self, extent: Box, noise: float) -> None:
        corners = np.floor(np.array(extent) / self.side)
        cells = prod((corners[2:] - corners[:2] + 1).tolist())
        width, height = extent[2] - extent[0], extent[3] - extent[1]
        longer = max(width, height)
        # A huge cell can still have a border that happens to cross the site.
        dwarfs = 20 * noise < longer < self.side / 4
        if longer == 0:
            raise WayfoldError("Every fix is at the same spot. Check the position's columns.")
        if cells == 1 or dwarfs or cells > MAX_CELLS:
            gives = f"{cells:,.0f} cells" if cells > MAX_CELLS else "one cell for the whole site"
            apart = (
                "Take one site at a time with --window, if there are several. "
                if cells > MAX_CELLS
                else ""
            )
            raise WayfoldError(
                f"--cell {self.side:g} gives {gives}: the tracks cover {width:,.1f} by "
                f"{height:,.1f} m. {apart}Try --cell {float(f'{longer / 10:.1g}'):g}."
            )

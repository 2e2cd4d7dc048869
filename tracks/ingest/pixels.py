"""From a camera's pixels to metres on the floor, by a homography.

The user gives its 3 by 3 matrix, or four or more points as pixels and as metres.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ..readers.base import check_file

MAX_BYTES = 1_000_000
_PIXEL_NAME = re.compile(r"(?i)p[xy]|pix|im(a?ge?)|^[uv]$")
_Y_NAME = re.compile(r"(?i)y|^v$|north")


def homography_matrix(given: str | Sequence[Sequence[float]]) -> NDArray[np.float64]:
    """Return the (3, 3) matrix, from rows of numbers or the name of a file that has them."""
    name, rows = (given, _read_numbers(Path(given))) if isinstance(given, str) else ("It", given)
    widths = set(map(len, rows))
    is_matrix, are_points = widths == {3} and len(rows) == 3, widths == {4} and len(rows) >= 4
    if not (is_matrix or are_points) or not np.isfinite(numbers := np.array(rows, float)).all():
        raise WayfoldError(
            f"`homography=` cannot be used. {name} needs three rows of three numbers, or four or "
            "more rows with a point's x and y in pixels and then in metres."
        )
    matrix = numbers if is_matrix else _fit(numbers[:, :2], numbers[:, 2:])
    if np.linalg.matrix_rank(matrix) < 3:
        raise WayfoldError("`homography=` maps the whole image onto a line. Check its numbers.")
    return matrix


def to_metres_sql(matrix: NDArray, x: str, y: str) -> tuple[str, str]:
    """Return SQL for east and north, given SQL for the pixels."""
    east, north, scale = (
        f"({a!r}::DOUBLE * ({x}) + {b!r}::DOUBLE * ({y}) + {c!r}::DOUBLE)"
        for a, b, c in matrix.tolist()
    )
    return f"{east} / nullif({scale}, 0)", f"{north} / nullif({scale}, 0)"


def _fit(pixels: NDArray, metres: NDArray) -> NDArray:
    """Fit the matrix by the direct linear transform, on points that are centred and scaled."""
    before, after = _normaliser(pixels), _normaliser(metres)
    ones = np.ones((len(pixels), 1))
    source, target = np.hstack([pixels, ones]) @ before.T, np.hstack([metres, ones]) @ after.T
    zeros = np.zeros_like(source)
    for_x = np.hstack([source, zeros, -target[:, :1] * source])
    for_y = np.hstack([zeros, source, -target[:, 1:2] * source])
    equations = np.vstack([for_x, for_y, np.zeros((1, 9))])
    _, singular_values, solutions = np.linalg.svd(equations, full_matrices=False)
    matrix = solutions[-1].reshape(3, 3)
    depths = source @ matrix[2]  # They have one sign, if all the points are in front of the camera.
    if (
        singular_values[7] < 1e-6
        or np.linalg.cond(matrix) > 1e6
        or depths.min() * depths.max() <= 0
    ):
        raise WayfoldError(
            "The points of `homography=` fit no flat floor. Give four of which no three are in a "
            "line, and check that each row has one point's pixels and metres."
        )
    return np.linalg.inv(after) @ matrix @ before


def _normaliser(points: NDArray) -> NDArray:
    (x, y), size = points.mean(axis=0), points.std(axis=0).max() or 1
    return np.array([[1, 0, -x], [0, 1, -y], [0, 0, size]]) / size


def _read_numbers(path: Path) -> list[list[float]]:
    """Return the numbers of each line that has three or more. A header may reorder four."""
    check_file(path)
    if path.stat().st_size > MAX_BYTES:
        raise WayfoldError(
            f"{path} is too large for `homography=`. Give a matrix, or a few points."
        )
    rows, roles = [], list[int]()
    for line in re.split(r"[\r\n\]]+", path.read_text(encoding="utf-8-sig", errors="replace")):
        line = line.replace(",", ".") if re.search("[;\t|]", line) else line
        fields, numbers = re.findall(r"""[^\s,;|\["']+""", line), []
        for field in fields:
            with suppress(ValueError):
                numbers.append(float(field))
        if len(numbers) >= 3:
            rows.append(numbers)
        elif len(fields) >= 4:
            names = fields[-4:]
            roles = [2 * (not _PIXEL_NAME.search(it)) + bool(_Y_NAME.search(it)) for it in names]
    if sorted(roles) == [0, 1, 2, 3] and set(map(len, rows)) == {4}:
        return [[row[roles.index(role)] for role in range(4)] for row in rows]
    return rows

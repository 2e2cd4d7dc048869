"""The reader of tables in memory: Arrow tables, and pandas or Polars data frames."""

from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from ...core.errors import WayfoldError
from .base import ReadRequest, Source, TrackReader, TrackTable, is_path


class DataFrameReader(TrackReader):
    format_name = "a data frame"
    has_typed_ids = True

    def recognises(self, source: Source) -> bool:
        return not is_path(source)

    def open(self, source: Source, request: ReadRequest) -> TrackTable:
        return TrackTable(request.database.from_arrow(as_arrow(source)), request.options)


def as_arrow(source: Source) -> pa.Table:
    """Convert a data frame, or anything else that Arrow accepts, to an Arrow table."""
    try:
        table = pa.table(_with_supported_types(source) if hasattr(source, "iloc") else source)
    except (TypeError, ValueError) as error:
        raise WayfoldError(
            f"Cannot use this {type(source).__name__} as a table: {error}. "
            "Give a file, an Arrow table or a data frame."
        ) from None
    for index, field in enumerate(table.schema):
        # Arrow cannot decode the dictionaries of string views that Polars' categories become.
        if pa.types.is_dictionary(field.type) and field.type.value_type == pa.string_view():
            decodable = pa.dictionary(field.type.index_type, pa.large_string())
            table = table.set_column(index, field.name, table[index].cast(decodable))
    return table


def _with_supported_types(frame: Any) -> Any:
    """Convert the pandas columns that Arrow or DuckDB cannot hold. Mixed objects become text."""
    result = frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes if frame.ndim == 2 else ()):
        if dtype == np.float16:
            result.isetitem(index, frame.iloc[:, index].astype(float))
        elif dtype.kind == "O" and _holds_geometries(column := frame.iloc[:, index]):
            result.isetitem(index, _well_known_text(column))
        elif dtype.kind in "Oc" and not _has_one_type(column := frame.iloc[:, index]):
            result.isetitem(index, column.astype(object).map(str, na_action="ignore"))
    return result


def _holds_geometries(column: Any) -> bool:
    return any(isinstance(value, shapely.Geometry) for value in column.iloc[:100])


def _well_known_text(column: Any) -> list[str | None]:
    """Write Shapely's geometries as text. A GeoDataFrame's coordinate system goes before each."""
    shapes, crs = np.asarray(column, dtype=object), getattr(column.array, "crs", None)
    texts = shapely.to_wkt(np.where(shapely.is_geometry(shapes), shapes, None), -1)  # type: ignore[call-overload]
    srid = crs and (4326 if crs.is_geographic else crs.to_epsg())
    return [text and (f"SRID={srid};{text}" if srid else text) for text in texts]


def _has_one_type(column: Any) -> bool:
    try:
        dtype = pa.array(column).type
    except (pa.ArrowException, TypeError, OverflowError):
        return False
    return not (pa.types.is_dictionary(dtype) and isinstance(dtype.value_type, pa.ExtensionType))

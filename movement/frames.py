"""Returning a table as the kind of data frame that the user gave."""

from typing import Any

import narwhals as nw
import pyarrow as pa
import pyarrow.compute as pc

from ..tracks.readers.base import Source
from ..tracks.readers.data_frame import as_arrow
from ..tracks.visit_files import column_for, is_visits


def as_frame_like(table: pa.Table, source: Source) -> Any:
    """Convert `table` to the library of `source`. If that is no data frame, it stays Arrow.

    If `source` holds visits, `track_id` gets back the type that it has there.
    """
    given = nw.from_native(source, eager_only=True, pass_through=True)
    if not isinstance(given, nw.DataFrame):
        return table
    frame = nw.from_arrow(table, backend=given.implementation)
    if given.implementation.is_pandas():
        integer_array = nw.get_native_namespace(given).arrays.IntegerArray
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_integer(column.type) and column.null_count:  # Floats would lose digits.
                values, is_null = column.fill_null(0).to_numpy(), column.is_null().to_numpy()
                frame.to_native()[name] = integer_array(values, is_null, copy=True)
    if is_visits(source):
        # Reading turns categories and unusual types into plain ones, so take the user's own values.
        name = next(name for name in given.columns if column_for(str(name)) == "track_id")
        ids = as_arrow(given[:, [given.columns.index(name)]].to_native()).column(0)
        if pa.types.is_dictionary(ids.type):
            ids = ids.cast(ids.type.value_type)
        rows = pc.index_in(table["track_id"], ids.cast(table["track_id"].type))
        frame = frame.with_columns(track_id=given.get_column(name)[rows.to_numpy()])
    return frame.to_native()

"""The rows of `metrics.jsonl` as a TensorBoard event file."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

_AXES = "update", "round", "sweep", "steps", "trial"
"""A row's position on its curves is its value for the first of these keys that it has."""
_SERIES = "arm", "seed", "chain", "image", "block"
"""These keys tell one curve from another of the same name."""


def event_records(rows: Iterable[Mapping[str, Any]], began: float) -> bytes:
    """Return a record for each row that has numbers. `began` is the job's start, in Unix time."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer = RecordWriter(records := io.BytesIO())
    for row in rows:
        axis = next((key for key in _AXES if key in row), None)
        if axis is None:
            continue
        event = Event(wall_time=began + row.get("elapsed_seconds", 0), step=int(row[axis]))
        series = "".join(f"/{key} {row[key]}" for key in _SERIES if key in row)
        for name, value in row.items():
            if type(value) in (int, float) and name not in (axis, "elapsed_seconds", *_SERIES):
                tag = f"{row.get('stage', 'sampler')}/{name}{series}"
                event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())
    return records.getvalue()

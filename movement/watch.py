"""`wayfold watch`: a `Watcher` between a source of fixes and a sink of events, without Ray."""

import hashlib
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.interrupts import finishing_on_signals
from ..core.options import command
from ..core.progress import log
from ..tracks.live.channels import (
    STANDARD,
    BrokerAccess,
    MessageSource,
    ReaderGone,
    open_sink,
    open_source,
)
from ..tracks.live.hourly_files import HourlyFiles
from ..tracks.stages.tally import Tally, list_causes
from .options import WatcherOptions, WatchOptions
from .watcher import Event, Watcher

POLL_SECONDS = 0.1
MIN_BATCH_SECONDS, SMALL_BATCH = 0.01, 200  # Fewer messages than this wait a moment for more.
STATUS_SECONDS = 600.0


@command(WatchOptions)
def watch(options: WatchOptions) -> Tally:
    """Turn live fixes into visits and forecasts, and store no coordinate.

    It runs until its input ends or a signal stops it. Either ends every track, and writes their
    last visits. `wayfold.Watcher` does the same in your own loop.

    Returns
    -------
    Tally
        The numbers of `fixes`, of those `dropped` by cause, and of `splits` and `joins`.

    Examples
    --------
    >>> import json, pathlib, pyarrow as pa
    >>> walk = [{"track_id": "ann", "time": t, "x": t + 0.5, "y": 5} for t in range(30)]
    >>> _ = wayfold.summarise(pa.Table.from_pylist(walk), cell=10, out="grid.parquet")
    >>> _ = pathlib.Path("fixes.jsonl").write_text("\\n".join(map(json.dumps, walk)))
    >>> wayfold.watch("grid.parquet", from_="fixes.jsonl", every=60).fixes
    {"event": "occupancy", "time": 0.0, "counts": {"x0y0": 1}}
    {"event": "visit", "track_id": "ann", "step": 0, "cell": "x0y0", ...}
    {"event": "visit", "track_id": "ann", "step": 1, "cell": "x1y0", ...}
    {"event": "visit", "track_id": "ann", "step": 2, "cell": "x2y0", ...}
    30
    """
    _check_distinct_channels(options)
    access = BrokerAccess(options.client_id or _client_id(options), options.ca_file)
    watcher = Watcher(options.run, **options.model_dump(include={*WatcherOptions.model_fields}))
    with finishing_on_signals() as is_stopped, ExitStack() as stack:
        source = stack.enter_context(open_source(options.from_, access))
        sink = stack.enter_context(open_sink(options.to, "to", access))
        stored, gate = None, Gate((), options.min_tracks)
        if options.occupancy:
            stored = stack.enter_context(open_sink(options.occupancy, "occupancy", access))
        if options.out:
            files = stack.enter_context(HourlyFiles(Path(options.out), watcher.spec))
            watcher.on_visits.append(lambda visits: files.add(visits, watcher.tally))
        watcher.warm_up()
        log.info("Watching.")
        try:
            for events in _follow(watcher, source, is_stopped):
                sink.send(events)
                if stored:
                    stored.send([_shared(it, gate) for it in events if it["event"] == "occupancy"])
        except ReaderGone:
            watcher.close()
        tally = watcher.tally
        if watcher.problem and tally.fixes == sum(tally.dropped.values()):
            raise WayfoldError(f"No message was usable. {watcher.problem}")
        log.info(f"Read {tally.fixes:,} messages.")
        tally.log_losses()
    return tally


def _follow(
    watcher: Watcher, source: MessageSource, is_stopped: Callable[[], bool]
) -> Iterator[list[Event]]:
    """Yield the events of each batch of messages, and those of the silences between them."""
    reported_at = time.monotonic()
    while True:
        if is_stopped():
            source.stop()
        began = time.monotonic()
        if (messages := source.receive(POLL_SECONDS)) is None:
            break
        if messages:
            yield watcher.update(messages)
        elif source.is_connected:  # An outage of the broker is no silence of the tracks.
            yield watcher.wait(time.monotonic() - began)
        if len(messages) < SMALL_BATCH:
            time.sleep(max(began + MIN_BATCH_SECONDS - time.monotonic(), 0))
        if began > reported_at + STATUS_SECONDS:
            reported_at, tally = began, watcher.tally
            log.info(f"Read {tally.fixes:,} messages. Left out: {list_causes(tally.dropped) or 0}.")
    yield watcher.close()


def _shared(occupancy: Event, gate: Gate) -> Event:
    """Return the occupancy without what too few people support."""
    counts = {cell: n for cell, n in occupancy["counts"].items() if gate.is_enough(n)}
    shared = {"event": "occupancy", "time": occupancy["time"], "counts": counts}
    if gate.is_enough(occupancy.get("expected", -1)) or not gate.hides:
        return occupancy | shared
    return shared


def _client_id(options: WatchOptions) -> str:
    """Return a name that is the same when this command is run again, and differs for any other."""
    same = socket.gethostname(), str(Path.cwd()), options.run, options.model_dump_json()
    return "wayfold" + hashlib.sha256(repr(same).encode()).hexdigest()[:16]


def _check_distinct_channels(options: WatchOptions) -> None:
    """Refuse an output that is also an input, or another output."""
    used = {"the grid": options.run, "`from_=`": options.from_}
    for option, name in ("`to=`", options.to), ("`occupancy=`", options.occupancy):
        if name is None:
            continue
        for other, other_name in used.items():
            is_same = Path(name).resolve() == Path(other_name).resolve()
            if is_same and (name != STANDARD or other == "`to=`"):
                raise WayfoldError(f"{option} is the same as {other}. Choose another.")
        used[option] = name

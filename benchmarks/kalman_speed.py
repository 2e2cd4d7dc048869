"""The time to prepare a million fixes, against pykalman's own loop on a sample of them.

python benchmarks/kalman_speed.py
"""

import time
from collections import Counter

import numpy as np

from wayfold.envs.store import simulate_store
from wayfold.tracks.database import scratch_database
from wayfold.tracks.ingest.load import load_fixes
from wayfold.tracks.options import TripOptions
from wayfold.tracks.stages.smoothing import kalman_filter, pykalman_filter
from wayfold.tracks.trips import label_trips, new_trip_spec

FIXES, SAMPLE = 1_000_000, 20_000


def timed(work, *arguments):
    began = time.process_time()
    return work(*arguments), time.process_time() - began


with scratch_database() as database:
    store = load_fixes(database, [simulate_store(700)[:FIXES]], TripOptions())
    (fixes,) = store.batches()
    assert len(fixes.time) == FIXES
    # Once before the clock runs, so that imports and compiling do not count.
    label_trips(store.sample(SAMPLE), new_trip_spec(store, TripOptions()), Counter())
    spec, scales = timed(new_trip_spec, store, TripOptions())
begins = np.diff(fixes.track, prepend=-1) != 0
ours, filtering = timed(kalman_filter, fixes, begins, spec.motion)
tracks = [fixes.select(fixes.track == track) for track in range(fixes.track[SAMPLE])]
theirs, seconds = timed(lambda: [pykalman_filter(it, spec.motion)[0] for it in tracks])
theirs = np.concatenate(theirs)
loop = seconds * FIXES / len(theirs)
_, whole = timed(label_trips, fixes, spec, Counter())
print(f"largest difference {np.abs(ours[: len(theirs)] - theirs).max():.1e}; pykalman {loop:.0f} s")
for name, seconds in (("filter", filtering), ("prepare", whole), ("with scales", whole + scales)):
    print(f"{name}: {seconds:.2f} s, {loop / seconds:.0f} times as fast")

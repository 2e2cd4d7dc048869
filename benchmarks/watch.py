"""`wayfold watch` against `summarise` and `predict`, and its speed, memory, joins and arrivals.

python benchmarks/watch.py same [TRACKS --cell METRES]
python benchmarks/watch.py speed [--fixes 10000000]
python benchmarks/watch.py latency
python benchmarks/watch.py joins [TRACKS --cell METRES]
python benchmarks/watch.py arrivals [--shoppers 600] [--spacing 60]

Without TRACKS, it uses the simulated store. `--run` keeps the fitted model, for the next time.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import wayfold
from wayfold.envs.store import simulate_store
from wayfold.tracks.database import scratch_database
from wayfold.tracks.options import SummaryOptions
from wayfold.tracks.summary import open_pipeline

KEYS, TILL = ["track_id", "step"], "x9y0"
RATE, LIVE, FIXES_A_TRACK = 10, 2000, 100  # in the crowd


def disordered(tracks):
    """The rows as they would arrive: 5% up to 2 s late, and 1% twice."""
    rng = np.random.default_rng(0)
    rows = pd.concat([tracks, tracks.sample(frac=0.01, random_state=0)])
    delays = rng.uniform(0, 2, len(rows)) * (rng.random(len(rows)) < 0.05)
    return rows.iloc[np.argsort(rows.time.to_numpy() + delays, kind="stable")]


def replay(watcher, tracks, size):
    messages, events = tracks[["track_id", "time", "x", "y"]].to_dict("records"), []
    for start in range(0, len(messages), size):
        events += watcher.update(messages[start : start + size])
    events += watcher.close()
    return [
        pd.DataFrame(e for e in events if e["event"] == kind) for kind in ("visit", "occupancy")
    ]


def same(run, tracks):
    batch = wayfold.summarise(tracks, grid=run, keep_ids=True)
    batch = batch.to_pandas().merge(wayfold.predict(run, batch).to_pandas(), on=KEYS)
    live, _ = replay(wayfold.Watcher(run), disordered(tracks), 100)
    both = batch.merge(live, on=[*batch.columns.drop(["horizon", "probability"])])
    error = (both.probability_x - both.probability_y).abs().max()
    print(f"{len(both):,} of {len(batch):,} visits are the same, and {len(live):,} were emitted.")
    print(f"Their probabilities differ by at most {error:.1g}.")


def crowd(tracks, n_fixes):
    """Yield each tenth of a second's lines, from tracks that replay parts of the store's."""
    rng, paths = np.random.default_rng(0), tracks[["x", "y"]].to_numpy().round(2).tolist()
    ids = tracks.track_id.to_numpy()
    starts = np.flatnonzero(ids[FIXES_A_TRACK:] == ids[:-FIXES_A_TRACK])
    starts = rng.choice(starts, n_fixes // FIXES_A_TRACK + 2 * LIVE)
    tails = [f',"x":{x},"y":{y}}}\n' for x, y in paths]
    for tick in range(n_fixes // LIVE):
        generation, age = np.divmod(tick + np.arange(LIVE), FIXES_A_TRACK)
        track = (generation - np.arange(LIVE) // FIXES_A_TRACK) * LIVE + np.arange(LIVE)
        pairs = zip(track.tolist(), (starts[track] + age).tolist(), strict=True)
        now = tick / RATE
        yield "".join([f'{{"track_id":{i},"time":{now}{tails[row]}' for i, row in pairs]).encode()


def start_watch(run, folder):
    command = [Path(sys.executable).with_name("wayfold"), "watch", run, "--out", folder]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process, lines = subprocess.Popen(command, **pipes), []
    process.stderr.readline()  # It is ready.

    def read():
        lines.extend((time.monotonic(), line) for line in process.stdout)

    (reader := threading.Thread(target=read)).start()
    return process, psutil.Process(process.pid).children(recursive=True)[-1], lines, reader


def speed(run, tracks, folder, n_fixes):
    process, job, lines, reader = start_watch(run, folder)
    before, memory = sum(job.cpu_times()[:2]), []
    for tick, chunk in enumerate(crowd(tracks, n_fixes), start=1):
        process.stdin.write(chunk)
        if tick % (n_fixes // LIVE // 10) == 0:
            memory.append(job.memory_info().rss >> 20)
    seconds = sum(job.cpu_times()[:2]) - before
    process.stdin.close()
    reader.join()
    print(f"{n_fixes / seconds:,.0f} fixes a second of processor time, {len(lines):,} events.")
    print(f"Memory after each tenth, in MiB: {memory}")


def latency(run, tracks, folder, seconds=45):
    """Send the crowd in real time. A watcher in this process says which tick settles each visit."""
    chunks, watcher = list(crowd(tracks, seconds * RATE * LIVE)), wayfold.Watcher(run)
    settled_at, costs = {}, []
    for tick, chunk in enumerate(chunks):
        began = time.process_time()
        visits = [event for event in watcher.update(chunk.splitlines()) if "step" in event]
        costs += [time.process_time() - began] * len(visits)
        settled_at |= {(event["track_id"], event["step"]): tick for event in visits}
    process, _, lines, reader = start_watch(run, folder)
    start = time.monotonic()
    for tick, chunk in enumerate(chunks):
        time.sleep(max(start + tick / RATE - time.monotonic(), 0))
        process.stdin.write(chunk)
        process.stdin.flush()
    process.stdin.close()
    reader.join()
    events = ((at, json.loads(line)) for at, line in lines)
    ticks = ((at, settled_at.get((it.get("track_id"), it.get("step")))) for at, it in events)
    delays = [at - start - tick / RATE for at, tick in ticks if tick is not None]
    for name, values in ("Real time", delays), ("Processor time", costs):
        median, slowest = 1000 * np.quantile(values, [0.5, 0.99])
        print(f"{name}: median {median:.0f} ms, 99% within {slowest:.0f} ms, of {len(values):,}.")


def cut_by_gaps(tracks, rng, every=30, gap=3):
    """Drop `gap` seconds about `every` seconds, and give what follows the id `ID-NUMBER`."""
    parts = []
    for name, track in tracks.groupby("track_id"):
        cuts = track.time.min() + np.cumsum(rng.uniform(0.5, 1.5, 1000) * every)
        cuts = np.append(-np.inf, cuts[cuts < track.time.max() - 2 * gap])
        piece = np.searchsorted(cuts, track.time, "right") - 1
        track = track.assign(track_id=[f"{name}-{number}" for number in piece])
        parts.append(track[track.time >= cuts[piece] + gap])
    return pd.concat(parts)


def joins_in_file(tracks, grid):
    """Return the pairs of ids that `summarise` joins."""
    with scratch_database() as database:
        options = SummaryOptions(cell=grid, join=True)
        store = open_pipeline(database, [tracks], options).store
        (fixes,) = store.batches()
    joined = pd.DataFrame({"joined": fixes.track, "x": fixes.x, "y": fixes.y})
    rows = joined.merge(tracks.drop_duplicates(["x", "y"], keep=False))
    ids = rows.drop_duplicates("track_id").groupby("joined").track_id
    return {pair for _, names in ids for pair in pairwise(names)}


def joins_live(tracks, run):
    """Return the pairs of ids that a watcher joins."""
    watcher, pairs = wayfold.Watcher(run, join=True), set()
    live, continue_in = watcher._tracks, watcher._tracks._continue_in

    def noting(slot, earlier):
        pairs.add((live._keys[earlier][0][0], live._keys[slot][0][0]))
        continue_in(slot, earlier)

    live._continue_in = noting
    replay(watcher, disordered(tracks), 500)
    return pairs


def joins(run, tracks, cell):
    tracks, counts = tracks[["track_id", "time", "x", "y"]], np.zeros((2, 3), int)
    for seed in range(20, 25):
        cut = cut_by_gaps(tracks, np.random.default_rng(seed))
        pieces = (name.split("-") for name in cut.track_id.unique())
        true = {(f"{name}-{int(n) - 1}", f"{name}-{n}") for name, n in pieces if n != "0"}
        for row, found in enumerate([joins_in_file(cut, cell), joins_live(cut, run)]):
            counts[row] += len(found & true), len(found - true), len(true)
    for name, (right, wrong, gaps) in zip(("summarise", "watch"), counts, strict=True):
        print(f"{name}: {right / gaps:.1%} right and {wrong / gaps:.1%} wrong, of {gaps} gaps.")
    print(f"Joins of uncut tracks: {sorted(joins_in_file(tracks, cell))}, and live:")
    print(sorted(joins_live(tracks, run)))


def arrivals(run, shoppers, spacing, goal, within=60):
    """New shoppers come in at random moments, `spacing` seconds apart on average."""
    tracks = simulate_store(shoppers, rate=2, seed=1).to_pandas()
    entries = np.random.default_rng(1).exponential(spacing, shoppers).cumsum().round(1)
    tracks["time"] += entries[tracks.track_id] - 60 * tracks.track_id
    watcher = wayfold.Watcher(run, reach=goal, within=within, every=15)
    visits, forecasts = replay(watcher, disordered(tracks), 2000)
    exact = wayfold.summarise(tracks, grid=run, features="paper", keep_ids=True).to_pandas()
    seconds = np.exp(exact.log_dwell)
    began = seconds.groupby(exact.track_id).cumsum() - seconds
    began = (began + entries[exact.track_id.str.partition("#")[0].astype(int)])[exact.cell == goal]

    def count(start):
        return exact.track_id[began.index[(began > start) & (began <= start + within)]].nunique()

    forecasts = forecasts[forecasts.time.between(within, entries[-1])]
    true, last = forecasts.time.map(count), (forecasts.time - within).map(count)
    error, baseline = (forecasts.expected - true).abs().mean(), (last - true).abs().mean()
    holds = true.between(forecasts.low, forecasts.high).mean()
    print(f"{len(true):,} forecasts of {goal}: {forecasts.expected.mean():.2f} expected", end=" ")
    print(f"and {true.mean():.2f} true, from {len(visits):,} visits.")
    print(f"Mean error {error:.2f}, which is {1 - error / baseline:.0%} below the last minute's.")
    print(f"The 90% interval holds {holds:.1%} of the time.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["same", "speed", "latency", "joins", "arrivals"])
    parser.add_argument("tracks", nargs="?")
    parser.add_argument("--cell", type=float, default=5)
    parser.add_argument("--run")
    parser.add_argument("--fixes", type=int, default=10_000_000)
    parser.add_argument("--shoppers", type=int, default=600)
    parser.add_argument("--spacing", type=float, default=60)
    parser.add_argument("--goal", default=TILL)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    given = pd.read_parquet(options.tracks) if options.tracks else simulate_store().to_pandas()
    with tempfile.TemporaryDirectory() as scratch:
        run, out = options.run or f"{scratch}/run", f"{scratch}/visits"
        if not Path(run).exists():
            wayfold.MovementModel().fit(wayfold.summarise(given, cell=options.cell)).save(run)
        if options.what == "same":
            same(run, given)
        elif options.what == "speed":
            speed(run, simulate_store(30, rate=RATE).to_pandas(), out, options.fixes)
        elif options.what == "latency":
            latency(run, simulate_store(30, rate=RATE).to_pandas(), out)
        elif options.what == "joins":
            joins(run, given if options.tracks else given[given.track_id < 20], options.cell)
        else:
            arrivals(run, options.shoppers, options.spacing, options.goal)

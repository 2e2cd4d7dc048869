"""What a private release keeps: its errors beside other mechanisms, and its next-cell accuracy.

python benchmarks/release.py errors VISITS [--privtrace CHECKOUT]
python benchmarks/release.py forecasts VISITS [--epsilon 1 10]
python benchmarks/release.py speed VISITS

`--make store` or `--make city` first simulates VISITS. The unit is a track throughout.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import wayfold
from wayfold.algorithms.cells import parse_cell
from wayfold.algorithms.privacy.synthesis import RouteChain, sample_pool
from wayfold.algorithms.privacy.tables import CellTracks, RouteLevel
from wayfold.algorithms.privacy.utility import UtilityErrors, release_errors, utility_errors
from wayfold.envs.city import simulate_city
from wayfold.envs.store import simulate_store
from wayfold.movement.options import DEFAULT_DELTA
from wayfold.movement.release import release_or_refuse
from wayfold.movement.release_input import ReleaseInput
from wayfold.tracks.visit_files import read_visits, to_table
from wayfold.tracks.visits import KEYS, Visits

TRACKS = 10_000
FLOORS = (0, 2, 4, 6)  # times the Laplace scale: the baseline drops smaller counts
# PrivTrace is written for NumPy 1.14.
RUN_PRIVTRACE = (
    "import numpy, runpy; numpy.int = int; runpy.run_path('main.py', run_name='__main__')"
)


def make(kind, path):
    if kind == "store":
        wayfold.summarise(simulate_store(TRACKS + 1000, rate=1), cell=5, out=path)
    else:
        days = simulate_city(TRACKS, 1, interval=300)
        wayfold.summarise(days, cell=1000, keep_people=True, keep_stops=True, out=path)


def split(path):
    """Return up to 10,000 tracks, and the rest. Of fewer than 11,000, a fifth is held out."""
    visits = read_visits(path)
    n_tracks = len(visits.lengths)
    n_kept = TRACKS if n_tracks > TRACKS else 0.8 * n_tracks
    is_kept = (np.random.default_rng(0).permutation(n_tracks) < n_kept)[visits.tracks]
    table = visits.table.select([*KEYS, *visits.features])
    return [Visits(table.filter(rows), visits.spec, visits.tally) for rows in (is_kept, ~is_kept)]


def laplace_markov(real, epsilon, rng):
    """Yield a first-order chain's tracks for each of `FLOORS`. Each track has an L1 norm of 1.

    It is given the true cells, number of tracks and longest track for nothing.
    """
    (owners, moves), width = real.moves, real.n_cells + 1
    counts = np.bincount(moves, 1 / np.bincount(owners)[owners], width**2)
    noisy = (counts + rng.laplace(0, 1 / epsilon, width**2))[:-1]
    for floor in FLOORS:
        kept = noisy * (noisy > floor / epsilon)
        chain = RouteChain.of([RouteLevel(np.arange(len(noisy)), width)], [kept])
        yield sample_pool(chain, len(real.cells), real.lengths.max(), rng)


def privtrace(real, names, epsilon, checkout):
    """Give it the centres of each track's cells, and put its points back into those cells."""
    centres = np.array([parse_cell(name)[:2] for name in names]) + 0.5
    points = np.split(centres[real.cells], np.cumsum(real.lengths)[:-1])
    lines = (
        f"#{i}:\n>0:{''.join(f'{x},{y};' for x, y in track)}\n" for i, track in enumerate(points)
    )
    (checkout / "datasets" / "wayfold.dat").write_text("".join(lines))
    flags = ["--dataset_file_name=wayfold.dat", f"--total_epsilon={epsilon}"]
    command = [sys.executable, "-c", RUN_PRIVTRACE, *flags]
    subprocess.run(command, cwd=checkout, check=True, stdout=subprocess.DEVNULL)
    routes = []
    for line in (checkout / "generated_tras.txt").read_text().splitlines()[1::2]:
        track = np.array([point.split(",") for point in line[3:].split(";")[:-1]], float)
        cells = np.linalg.norm(track[:, None] - centres, axis=2).argmin(axis=1)
        routes.append(cells[np.diff(cells, prepend=-1) != 0])
    owners = np.arange(len(routes)).repeat([*map(len, routes)])
    return CellTracks(np.concatenate(routes), owners, real.n_cells, len(routes))


def errors(given):
    visits = read_visits(given.visits)
    real = ReleaseInput.of(
        [split(given.visits)[0] if len(visits.lengths) > TRACKS else visits], "track"
    )
    rng, epsilon, found = np.random.default_rng(0), given.epsilon[0], {"wayfold": [], "Markov": []}
    for _ in range(given.repeats):
        released = release_or_refuse(real, epsilon, DEFAULT_DELTA)
        found["wayfold"].append(release_errors(real.names, real.tracks, None, released)[0])
        chains = laplace_markov(real.tracks, epsilon, rng)
        found["Markov"].append([utility_errors(real.tracks, tracks) for tracks in chains])
        if given.privtrace:
            tracks = privtrace(real.tracks, real.names, epsilon, given.privtrace)
            found.setdefault("PrivTrace", []).append(utility_errors(real.tracks, tracks))
    print(*UtilityErrors._fields, "in percent")
    print("wayfold's worst", (100 * np.max(found["wayfold"], axis=0)).round(1))
    for name, rows in found.items():  # The baseline gets its best floor for each measure.
        print(name, (100 * np.mean(rows, axis=0).reshape(-1, 4).min(axis=0)).round(1))


def top1(training, held, given):
    """Fit a model, and return how often it names the next cell of the held-out tracks."""
    model = wayfold.MovementModel(chains=1, sweeps=given.sweeps, held_out=0, min_tracks=1)
    found = model.fit(training).predict(held.table)["next_cell"].to_pylist()
    cells, is_last = held.table["cell"].to_numpy(), np.diff(held.tracks, append=-1) != 0
    return 100 * np.mean(np.array(found, object) == np.where(is_last, None, np.roll(cells, -1)))


def forecasts(given):
    training, held = split(given.visits)

    def scores(table):  # Without features, the PHMM is MM-2.
        return top1(table.select(KEYS), held, given), top1(table, held, given)

    print("MM-2 and PHMM-2, fitted to real tracks", np.round(scores(training.table), 1))
    real = ReleaseInput.of([training], "track")
    for epsilon in given.epsilon:
        releases = (release_or_refuse(real, epsilon, DEFAULT_DELTA) for _ in range(given.repeats))
        found = [scores(real.synthetic_visits(released).table) for released in releases]
        print(
            f"epsilon {epsilon:g}: mean",
            np.mean(found, 0).round(1),
            "worst",
            np.min(found, 0).round(1),
        )


def speed(given):
    """Time the whole command on copies of the tracks that make a million visits."""
    visits = read_visits(given.visits)
    copies = Visits.joined([visits] * -(-1_000_000 // len(visits.table)))
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(to_table(copies), path := Path(folder, "visits.parquet"))
        start = time.process_time()
        wayfold.release(path, epsilon=given.epsilon[0], unit="track", out=Path(folder, "run"))
    print(f"{len(copies.table):,} visits: {time.process_time() - start:.1f} s of processor time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["errors", "forecasts", "speed"])
    parser.add_argument("visits")
    parser.add_argument("--make", choices=["store", "city"])
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--sweeps", type=int, default=30)
    parser.add_argument("--privtrace", type=Path)
    arguments = parser.parse_args()
    logging.getLogger("wayfold").setLevel(logging.ERROR)
    if arguments.make:
        make(arguments.make, arguments.visits)
    globals()[arguments.measure](arguments)

"""Running named measurements over several seeds on one Ray, and printing each figure."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from wayfold.distributed.runtime import ray_running


class Tally:
    """Counts calls in any process, as the bytes of a file."""

    def __init__(self, path):
        self.path = path

    @property
    def total(self):
        return self.path.stat().st_size

    def counting(self, function):
        path = self.path

        def counted(argument):
            with path.open("ab") as file:
                file.write(b".")
            return function(argument)

        return counted


def timed(function, *arguments, clock=time.perf_counter, **options):
    began = clock()
    found = function(*arguments, **options)
    return clock() - began, found


def over_seeds(description, measures):
    """Each measure takes a seed and an empty folder, and gives a dict of figures."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"Default: {' '.join(measures)}")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    with ray_running():
        for name in arguments.names or measures:
            rows = []
            for seed in range(arguments.first_seed, arguments.seeds):
                started = time.perf_counter()
                with tempfile.TemporaryDirectory() as folder:
                    row = measures[name](seed, Path(folder))
                rows.append(row | {"seconds": time.perf_counter() - started})
                print(name, seed, rows[-1], file=sys.stderr, flush=True)
            print_figures(name, rows)


def spread(values, decimals=0):
    median, least, most = (f"{it:.{decimals}f}" for it in np.percentile(values, [50, 0, 100]))
    return median if least == most else f"{median} ({least} to {most})"


def print_figures(title, rows):
    print(title)
    for figure in rows[0]:
        values = [row[figure] for row in rows]
        each = " ".join(f"{value:.5g}" for value in values)
        print(f"  {figure}: median {np.median(values):.5g} of {each}", flush=True)

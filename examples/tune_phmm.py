"""A Tune search of your own over the PHMM's settings. Each trial is a whole `wayfold.fit`.

python tune_phmm.py VISITS
"""

import sys
import tempfile
from pathlib import Path

import pyarrow.parquet
from ray import tune

import wayfold

CHAINS = 2
# The trial itself mostly waits. Its chains take turns on the second bundle.
RESOURCES = tune.PlacementGroupFactory([{"memory": 2**28}, {"CPU": 1}])


def trial(config, visits):
    with tempfile.TemporaryDirectory() as out:
        run = wayfold.fit(visits, chains=CHAINS, config=config, out=out)
    tune.report({"next_cell": run["scores"][f"PHMM-{config['order']}"]["top1"][0]})


SPACE = {
    "order": tune.grid_search([1, 2, 3]),
    "max_states": tune.grid_search([8, 64]),
    "sweeps": 100,
}

if __name__ == "__main__":
    storage = tune.RunConfig(storage_path=str(Path("runs").resolve()))
    # The table travels through Ray, so the workers need no copy of the file.
    on_visits = tune.with_parameters(trial, visits=pyarrow.parquet.read_table(sys.argv[1]))
    tuner = tune.Tuner(
        tune.with_resources(on_visits, RESOURCES), param_space=SPACE, run_config=storage
    )
    best = tuner.fit().get_best_result("next_cell", "max")
    print(
        f"{best.config} names the next cell on {best.metrics['next_cell']:.1%} of held-out visits."
    )

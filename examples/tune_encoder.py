"""A Tune search of your own over the encoder's settings. Each trial is a whole `wayfold.train`.

python tune_encoder.py [TRIALS]
"""

import sys
import tempfile
from pathlib import Path

from ray import tune

import wayfold


def trial(learner):
    with tempfile.TemporaryDirectory() as out:
        config = {"learner": learner}
        run = wayfold.train(trainer="triplet", policy="none", config=config, out=out)
    tune.report({"accuracy": run["task_accuracy"]})


SPACE = {"margin": tune.loguniform(0.1, 4), "dimension": tune.choice([8, 16, 32]), "max_rounds": 4}

if __name__ == "__main__":
    storage = tune.RunConfig(storage_path=str(Path("runs").resolve()))
    search = tune.TuneConfig("max", "accuracy", num_samples=int([*sys.argv, 8][1]))
    tuner = tune.Tuner(trial, param_space=SPACE, tune_config=search, run_config=storage)
    best = tuner.fit().get_best_result()
    print(f"{best.config} agrees on {best.metrics['accuracy']:.1%} of held-out steps.")

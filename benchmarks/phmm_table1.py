"""Table 1 of Jitta and Klami: next-cell accuracy on four kinds of artificial data.

python benchmarks/phmm_table1.py
"""

import tempfile

import numpy as np
import pyarrow as pa

import wayfold
from wayfold.algorithms.phmm.evaluation import NO_BLUR, fit_markov
from wayfold.algorithms.phmm.forecasts import forecast_all
from wayfold.algorithms.phmm.sampler import IN_USE_SHARE
from wayfold.algorithms.phmm.sequences import Sequences
from wayfold.distributed.runtime import ray_running
from wayfold.envs.artificial import N_CELLS, ArtificialModel

LENGTH, DRAWS = 5000, 5
COLUMNS = ("MM-1", "MM-2", "PHMM-1", "PHMM-2", "generating model")


def one_draw(order, n_states, seed):
    """Each model's accuracy, and the true and the found number of states in use."""
    rng = np.random.default_rng([order, n_states, seed])
    model = ArtificialModel.draw(rng, order=order, n_states=n_states)
    train, test = model.sample(LENGTH, rng), model.sample(LENGTH, rng)
    tables = [
        pa.table({"track_id": [0] * LENGTH, "step": range(LENGTH), "cell": cells, "f": feature})
        for cells, _, feature in (train, test)
    ]
    bare_train, bare_test = (
        Sequences.of_tracks(cells, np.zeros((LENGTH, 0)), np.array([LENGTH]), N_CELLS)
        for cells, _, _ in (train, test)
    )
    guesses = [
        forecast_all(fit_markov(bare_train, history, None, rng), bare_test, NO_BLUR, 1).likeliest
        for history in (1, 2)
    ]
    for history in (1, 2):  # and as many chains, which keeps the benchmark to minutes
        with tempfile.TemporaryDirectory() as out:
            run = wayfold.fit(tables[0], order=history, chains=history, min_tracks=1, out=out)
            guesses.append(wayfold.predict(run, tables[1])["next_cell"].to_numpy())
    guesses.append(model.forecast(test[0], test[2]).argmax(axis=1))
    accuracies = [100 * np.mean(guess.ravel()[:-1] == test[0][1:]) for guess in guesses]
    return (
        accuracies,
        np.count_nonzero(np.bincount(train[1]) >= IN_USE_SHARE * LENGTH),
        run["states"],
    )


if __name__ == "__main__":
    print("| Data |", " | ".join(COLUMNS), "| gap: median, worst | states: true | found |")
    with ray_running():
        for order, n_states in ((1, 1), (1, 5), (2, 1), (2, 5)):
            draws = [one_draw(order, n_states, seed) for seed in range(DRAWS)]
            accuracies, true, found = map(np.array, zip(*draws, strict=True))
            gaps = accuracies[:, -1] - accuracies[:, -2]
            medians = " | ".join(f"{value:.1f}" for value in np.median(accuracies, axis=0))
            print(
                f"| O={order}, K={n_states} | {medians} | {np.median(gaps):.1f}, {gaps.max():.1f} "
                f"| {true} | {found} |"
            )

"""The manual's table and plot, from the results that peers.py wrote.

python benchmarks/peer_pages.py benchmarks/peer_results
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
from contests import CONTESTS
from scipy.stats import gmean
from tabling import spread

from wayfold.core.pages import new_figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
COLUMNS = ["Problem", "Method", "Reached", "Share of optimum, %", "Steps, thousands", "Seconds"]


def reached(runs, contest):
    return sum(run["share"] is not None and run["share"] >= contest.target for run in runs)


def solves(runs, contest):
    return 2 * reached(runs, contest) > len(runs)


def time_ratios(results):
    """Our default policy's median seconds over the fastest peer's, wherever a peer solves it."""
    ratios = {}
    for name, result in results.items():
        seconds = {
            method: np.median([run["seconds"] for run in runs])
            for method, runs in result["methods"].items()
            if solves(runs, CONTESTS[name])
        }
        if peers := [seconds[peer] for peer in result["chosen"] if peer in seconds]:
            ratios[name] = round(float(seconds.get("wayfold, dqn", np.inf) / min(peers)), 2)
    return ratios


def table(results):
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for name, result in results.items():
        contest = CONTESTS[name]
        for at, (method, runs) in enumerate(result["methods"].items()):
            shares = [100 * run["share"] for run in runs if run["share"] is not None]
            rows.append(
                [
                    "" if at else contest.title,
                    method,
                    f"{reached(runs, contest)} of {len(runs)}",
                    spread(shares) if shares else "No result",
                    spread([run["steps"] / 1_000 for run in runs]),
                    spread([run["seconds"] for run in runs]) if solves(runs, contest) else "",
                ]
            )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def plot(results, path):
    figure = new_figure(9, 3.6)
    axes = figure.subplots()
    for at, (name, result) in enumerate(results.items()):
        for rank, (method, runs) in enumerate(result["methods"].items()):
            shares = [100 * (run["share"] or 0) for run in runs]
            x, label = at + (rank - 1.5) / 5, None if at else method
            axes.bar(x, np.median(shares), 0.18, color=f"C{rank}", label=label)
            axes.plot([x, x], [min(shares), max(shares)], color="black", linewidth=1)
        axes.hlines(100 * CONTESTS[name].target, at - 0.45, at + 0.45, "grey", "dotted")
    titles = [CONTESTS[name].title.replace(" ", "\n", 1) for name in results]
    axes.set_xticks(range(len(results)), titles)
    axes.set(ylabel="% of the optimum: median and range", ylim=(0, 105))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def publish(folder):
    files = {name: folder / f"{name}.json" for name in CONTESTS}
    results = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    page = DOCS / "benchmarks.md"
    page.write_text(re.sub(r"\| Problem \| Method.*\n(\|.*\n)*", table(results), page.read_text()))
    plot(results, DOCS / "peers.png")
    ratios = time_ratios(results)
    print(
        f"Our time over the best peer's: {ratios}. Geometric mean {gmean([*ratios.values()]):.2f}"
    )


if __name__ == "__main__":
    publish(Path(sys.argv[1]))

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
ALONE = "wayfold, rewards alone"
METHODS = ["wayfold, dqn", "wayfold, plan", ALONE, "RecurrentPPO", "Frame-stacked DQN"]


def reached(runs, contest):
    return sum(run["share"] is not None and run["share"] >= contest.target for run in runs)


def solves(runs, contest):
    return 2 * reached(runs, contest) > len(runs)


def time_ratios(results, ours):
    """The median seconds of `ours(contest)` over the fastest peer's, wherever a peer solves it."""
    ratios = {}
    for name, result in results.items():
        seconds = {
            method: np.median([run["seconds"] for run in runs])
            for method, runs in result["methods"].items()
            if solves(runs, CONTESTS[name])
        }
        if peers := [seconds[peer] for peer in result["chosen"] if peer in seconds]:
            ratios[name] = round(float(seconds.get(ours(CONTESTS[name]), np.inf) / min(peers)), 2)
    return ratios


def table(results):
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for name, result in results.items():
        contest = CONTESTS[name]
        for at, (method, runs) in enumerate(in_order(result)):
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
    return markdown(rows)


def levels_table(results):
    """One row for each contest that has no expert."""

    def summary(runs, contest):
        shares = [100 * run["share"] for run in runs if run["share"] is not None]
        steps, seconds = (np.median([run[key] for run in runs]) for key in ("steps", "seconds"))
        cost = f" in {steps / 1_000:.0f},000 steps and {seconds:.0f} s"
        if not shares:
            return "No result"
        return f"{round(np.median(shares))}%{cost if solves(runs, contest) else ''}"

    methods = METHODS[METHODS.index(ALONE) :]
    rows = [["Level", *methods], ["---"] * (1 + len(methods))]
    for name, result in results.items():
        contest, runs = CONTESTS[name], result["methods"]
        cells = [summary(runs[it], contest) if it in runs else "Not run" for it in methods]
        rows.append([contest.title, *cells])
    return markdown(rows)


def markdown(rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def in_order(result):
    return [
        (method, result["methods"][method]) for method in METHODS if method in result["methods"]
    ]


def plot(results, path):
    figure = new_figure(9, 3.6)
    axes = figure.subplots()
    for at, (name, result) in enumerate(results.items()):
        for method, runs in in_order(result):
            rank = METHODS.index(method)
            shares = [100 * (run["share"] or 0) for run in runs]
            x, label = at + (rank - 2) / 6, None if at else method
            axes.bar(x, np.median(shares), 0.15, color=f"C{rank}", label=label)
            axes.plot([x, x], [min(shares), max(shares)], color="black", linewidth=1)
        axes.hlines(100 * CONTESTS[name].target, at - 0.45, at + 0.45, "grey", "dotted")
    titles = [
        CONTESTS[name].title.replace(" ", "\n", 1).replace("Easy", "\nEasy") for name in results
    ]
    axes.set_xticks(range(len(results)), titles)
    axes.set(ylabel="% of the optimum: median and range", ylim=(0, 105))
    figure.legend(loc="outside upper center", ncols=len(METHODS), frameon=False, columnspacing=1)
    figure.savefig(path, dpi=100)


def publish(folder):
    files = {name: folder / f"{name}.json" for name in CONTESTS}
    results = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    judged = {name: result for name, result in results.items() if CONTESTS[name].expert}
    levels = {name: result for name, result in results.items() if name not in judged}
    text = (page := DOCS / "benchmarks.md").read_text()
    text = re.sub(r"\| Problem \| Method.*\n(\|.*\n)*", table(judged), text)
    page.write_text(re.sub(r"\| Level \| wayfold.*\n(\|.*\n)*", levels_table(levels), text))
    plot(judged, DOCS / "peers.png")
    for given, ours in {
        "an expert, where there is one": lambda it: "wayfold, dqn" if it.expert else ALONE,
        "rewards alone": lambda it: ALONE,
    }.items():
        ratios = time_ratios(results, ours)
        print(f"Our time with {given}, over the best peer's: {ratios}")
        print(f"Geometric mean {gmean([*ratios.values()]):.2f}")


if __name__ == "__main__":
    publish(Path(sys.argv[1]))

"""wayfold beside RecurrentPPO and frame-stacked DQN, one after the other on the same problems.

OMP_NUM_THREADS=1 python benchmarks/peers.py [grid sparse large office first previous]

Each problem's results go to a file in --out, and the manual's table and plot are made from those.
The files are kept with the code, so that one problem can be run again without the others.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from contests import CONTESTS
from peer_pages import publish
from peer_policies import PEERS, train_peer

import wayfold
from rewards import played

SEARCH_SEED = 100
OUR_SECONDS, SLOW_SECONDS = 600, 180


def train_ours(name, policy, seed):
    """The whole command is timed: start-up, the experts' episodes, every test, and the report."""
    contest = CONTESTS[name]
    with tempfile.TemporaryDirectory() as folder:
        steps, run = Path(folder, "steps"), Path(folder, "run")
        flags = {"env": "contests:Counted", "expert": contest.expert, "policy": policy}
        flags |= {"seed": seed, "out": run}
        began = time.perf_counter()
        job = subprocess.Popen(
            ["wayfold", "train", *(f"--{flag}={value}" for flag, value in flags.items())],
            cwd=Path(__file__).parent,
            env=os.environ | {"CONTEST": name, "STEPS": str(steps)},
            stdout=subprocess.DEVNULL,
        )
        try:
            job.wait(OUR_SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()  # A job in the background ignores SIGINT.
            job.wait()
        cost = {"steps": steps.stat().st_size, "seconds": time.perf_counter() - began}
        if job.returncode:
            return cost | {"share": None}
        return cost | {
            "share": played(wayfold.load(run), contest.make())["return"] / contest.optimum
        }


def searched(builds, contest, budget):
    """The setting that reaches the target soonest, or else comes closest."""

    def cost(build):
        found = noted(build.keywords, train_peer(build, contest, SEARCH_SEED, budget))
        return -min(found["share"], contest.target), found["steps"]

    return min(builds, key=cost)


def noted(label, row):
    print(" ", label, row, flush=True)
    return row


def contend(name, seeds):
    contest, methods = CONTESTS[name], {}
    for policy in ("dqn", "plan"):
        methods[f"wayfold, {policy}"] = runs = []
        for seed in seeds:
            runs.append(noted(policy, train_ours(name, policy, seed)))
            if runs[0]["seconds"] > SLOW_SECONDS:
                break  # That is a loss already, and four more seeds would take long to repeat it.
    budget, chosen = contest.peer_steps, {}
    for peer, builds in PEERS.items():
        build = searched(builds, contest, budget)
        chosen[peer] = build.keywords
        methods[peer] = [noted(peer, train_peer(build, contest, seed, budget)) for seed in seeds]
    return {"methods": methods, "chosen": chosen, "budget": budget}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CONTESTS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("peer_results"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.names:
        print(name, flush=True)
        (given.out / f"{name}.json").write_text(json.dumps(contend(name, range(given.seeds))))
    publish(given.out)

"""wayfold beside RecurrentPPO and frame-stacked DQN, one after the other on the same problems.

OMP_NUM_THREADS=1 python benchmarks/peers.py [grid sparse large office first previous]

Each problem's results go to a file in --out, and the manual's table and plot are made from those.
The files are kept with the code, so that one problem or method can be run again without the others.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from contests import CONTESTS
from peer_pages import publish
from peer_policies import PEERS
from step_log import counts
from tabling import timed

import wayfold
from rewards import played

SEARCH_SEED = 100
OURS, OUR_SECONDS = {f"wayfold, {policy}": policy for policy in ("dqn", "plan")}, 600


def train_ours(name, policy, seed):
    """The whole command is timed: start-up, the experts' episodes, every test, and the report."""
    contest = CONTESTS[name]
    with tempfile.TemporaryDirectory() as folder:
        steps, run = Path(folder, "steps"), Path(folder, "run")
        flags = {"env": "contests:counted", "expert": contest.expert, "policy": policy}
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
        cost = {"steps": counts(steps)["steps"], "seconds": time.perf_counter() - began}
        if job.returncode:
            return cost | {"share": None}
        return cost | {
            "share": played(wayfold.load(run), contest.make())["return"] / contest.optimum
        }


def train_theirs(name, peer, setting, seed):
    """The whole command is timed here too: imports, training and its tests."""
    words = [sys.executable, Path(__file__).with_name("peer_policies.py"), name, peer]
    seconds, printed = timed(subprocess.check_output, [*words, json.dumps(setting), str(seed)])
    return json.loads(printed) | {"seconds": seconds}


def searched(name, peer):
    """The setting that reaches the target soonest, or else comes closest."""

    def cost(setting):
        found = noted(setting, train_theirs(name, peer, setting, SEARCH_SEED))
        return -min(found["share"], CONTESTS[name].target), found["steps"]

    return min(PEERS[peer][1], key=cost)


def noted(label, row):
    print(" ", label, row, flush=True)
    return row


def contend(name, methods, seeds, file):
    """Replace these methods' results in the file. A peer's search is made only once."""
    results = json.loads(file.read_text()) if file.exists() else {"methods": {}, "chosen": {}}
    for method in methods:
        if method in PEERS:
            setting = results["chosen"].get(method) or searched(name, method)
            results["chosen"][method] = setting
            train = partial(train_theirs, name, method, setting)
        else:
            train = partial(train_ours, name, OURS[method])
        results["methods"][method] = [noted(method, train(seed)) for seed in seeds]
        file.write_text(json.dumps(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CONTESTS))
    parser.add_argument("--methods", nargs="+", default=[*OURS, *PEERS], choices=[*OURS, *PEERS])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("peer_results"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.names:
        print(name, flush=True)
        contend(name, given.methods, range(given.seeds), given.out / f"{name}.json")
    publish(given.out)

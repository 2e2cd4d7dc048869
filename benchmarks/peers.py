"""wayfold beside RecurrentPPO and frame-stacked DQN, one after the other on the same problems.

OMP_NUM_THREADS=1 python benchmarks/peers.py [NAME ...]

The names are those of `contests.CONTESTS`.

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
OUR_SECONDS = 600
OURS = {
    "wayfold, dqn": {"policy": "dqn", "has_expert": True},
    "wayfold, plan": {"policy": "plan", "has_expert": True},
    "wayfold, rewards alone": {"policy": "dqn", "has_expert": False},
}


def train_ours(name, seed, policy, has_expert):
    """The whole command is timed: start-up, the experts' episodes, every test, and the report."""
    contest = CONTESTS[name]
    with tempfile.TemporaryDirectory() as folder:
        steps, run = Path(folder, "steps"), Path(folder, "run")
        flags = {"env": "contests:counted", "policy": policy, "seed": seed, "out": run}
        flags |= {"expert": contest.expert} if has_expert else {}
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


def read(file):
    return json.loads(file.read_text()) if file.exists() else {"methods": {}, "chosen": {}}


def setting_for(name, peer, folder):
    """A peer's search is made only once, and on the easiest level of a game."""
    contest = CONTESTS[name]
    if chosen := read(folder / f"{name}.json")["chosen"].get(peer):
        return chosen
    if not contest.searched_on:
        return searched(name, peer)
    setting = setting_for(contest.searched_on, peer, folder)
    return setting | ({"frames": contest.frames} if contest.frames and "frames" in setting else {})


def contend(name, methods, seeds, folder):
    """Replace these methods' results in the contest's file."""
    results = read(file := folder / f"{name}.json")
    for method in methods:
        if method in PEERS:
            setting = results["chosen"][method] = setting_for(name, method, folder)
            train = partial(train_theirs, name, method, setting)
        elif OURS[method]["has_expert"] and not CONTESTS[name].expert:
            continue
        else:
            train = partial(train_ours, name, **OURS[method])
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
        contend(name, given.methods, range(given.seeds), given.out)
    publish(given.out)

"""Hashes of every command's seeded outputs, to show that a change to the code changes no result.

python benchmarks/output_hashes.py FOLDER [CASE ...]

FOLDER holds the inputs, the outputs and the hashes of the first run of each case. Run the script
once before the change and once after it: the second run names each file that differs. A case reads
the first run's outputs of other cases, so it also shows that earlier files give the same answers.

Reports are left out, and so are the prose, times, hosts and input hashes in the other files.
"""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet

from wayfold.envs.carts import simulate_carts, store_zones
from wayfold.envs.store import simulate_store

WAYFOLD = Path(sys.executable).with_name("wayfold")
DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
EXPERTS = "wayfold.envs.experts"
WORLD = "env_options = { size = 3, targets = [[0, 0], [2, 2], [0, 2]] }\nmax_episode_steps = 24\n"
LEARNING = """
learner = { batch_steps = 400, held_out_steps = 600, max_rounds = 3 }
dqn = { max_steps = 1500, width = 16, evaluation_episodes = 4, test_episodes = 4 }
"""
CONFIGS = {
    "world": WORLD,
    "small": WORLD + LEARNING,
    "other": "max_episode_steps = 60" + LEARNING,
    "compare": WORLD + LEARNING.replace("1500", "400") + "compare.seeds = 1",
    "sweep": WORLD + LEARNING + "sweep = { first_rung = 1, space.learner.dimension = [4, 8] }",
    "embed": "max_steps = 3000\nlearner = { blocks = 1, width = 8, dimension = 4 }",
}
SMALL = f"--config small.toml --expert {EXPERTS}:numbering"
CASES = {
    "summarise": "summarise store.parquet --cell 5 --out @/visits.parquet",
    "summarise-other": "summarise other.parquet --grid first/summarise/visits.parquet "
    "--out @/visits.parquet",
    "summarise-carts": "summarise carts.parquet --zones zones.csv --split-idle 300 "
    "--features coarse --keep-ids --out @/visits.csv",
    "summarise-paper": "summarise store.parquet --cell 5 --features paper --out @/visits.parquet",
    **{
        f"read-{path.name}": f"summarise {path} --cell {metres} --out @/visits.parquet"
        for pattern, metres in {
            "thor*": 2,
            "porto*": 1000,
            "kobe*": 200,
            "formats/petrack*": 1,
            "formats/kobe*": 200,
            "formats/semicolon*": 200,
            "formats/movebank*": 200,
        }.items()
        for path in sorted(DATA.glob(pattern))
    },
    "flows": "flows first/summarise/visits.parquet --after x1* --min-stay 4 --out @/flows.csv",
    "diff": "diff first/summarise/visits.parquet first/summarise-other/visits.parquet --out @",
    "describe": "describe other.parquet --cell 10 --out @",
    "audit": "audit other.parquet --cell 10 --out @",
    "fit": "fit first/summarise/visits.parquet --chains 2 --sweeps 30 --seed 3 --out @",
    "fit-tracks": "fit other.parquet --cell 5 --examples --chains 1 --sweeps 10 --out @",
    "predict": "predict first/fit other.parquet --horizon 3 --out @/next.parquet",
    "predict-arrivals": "predict first/fit first/summarise-other/visits.parquet --reach x1y1 "
    "--within 60 --out @/arrivals.csv",
    "embed-visits": "embed first/summarise/visits.parquet --stay 20 --config embed.toml --out @",
    "embed-tracks": "embed store.parquet --stay 20 --config embed.toml --out @",
    "predict-visits": "predict first/embed-visits first/summarise-other/visits.parquet "
    "--out @/destinations.parquet",
    "predict-tracks": "predict first/embed-tracks other.parquet --out @/destinations.parquet",
    "judge": f"judge --config world.toml --expert {EXPERTS}:numbering --steps 3000 --out @",
    "train-dqn": f"train {SMALL} --out @",
    "train-triplet": f"train {SMALL} --trainer triplet --policy none --out @",
    "train-em": f"train {SMALL} --trainer em --policy none --out @",
    "train-folder": "train --config small.toml --expert first/judge --policy none --out @",
    "train-arena": "train --env wayfold/Arena-v0 --config other.toml --out @",
    "train-plan": f"train --env wayfold/Office-v0 --reward-of {EXPERTS}:office1 --policy plan "
    "--out @",
    "train-reuse": "train --env wayfold/Office-v0 --encoder first/train-plan "
    f"--reward-of {EXPERTS}:office2 --policy plan --out @",
    "export": f"export first/train-reuse --expert {EXPERTS}:office2 --out @",
    "compare": f"compare --config compare.toml --expert {EXPERTS}:numbering --out @",
    "sweep": f"sweep --config sweep.toml --expert {EXPERTS}:numbering --out @",
}
"""`@` is the case's own folder."""
IGNORED_KEYS = {
    *("warnings", "notes", "reason", "personal_data"),
    *("seconds", "elapsed_seconds", "host", "digest", "fingerprints"),
}


def write_inputs(folder):
    pyarrow.parquet.write_table(simulate_store(120, rate=1), folder / "store.parquet")
    pyarrow.parquet.write_table(simulate_store(40, rate=1, seed=1), folder / "other.parquet")
    pyarrow.parquet.write_table(next(simulate_carts(carts=3)), folder / "carts.parquet")
    pyarrow.csv.write_csv(store_zones(), folder / "zones.csv")
    for name, text in CONFIGS.items():
        (folder / f"{name}.toml").write_text(text)


def canonical(text):
    values = json.loads(
        text, object_hook=lambda keys: {key: keys[key] for key in keys.keys() - IGNORED_KEYS}
    )
    return json.dumps(values, sort_keys=True)


def content(path):
    """Parallel tasks log in any order, so the rows of the metrics are sorted."""
    match path.suffix:
        case ".json":
            return canonical(path.read_text()).encode()
        case ".jsonl":
            return "\n".join(sorted(map(canonical, path.read_text().splitlines()))).encode()
        case ".toml":
            return json.dumps(tomllib.loads(path.read_text()), sort_keys=True).encode()
    return path.read_bytes()


def hashes(folder):
    files = sorted(path for path in folder.iterdir() if path.suffix != ".html")
    return {path.name: hashlib.sha256(content(path)).hexdigest() for path in files}


def run(case, folder):
    """The names of the files that differ from those of the case's first run."""
    first = folder / "first" / case
    out = folder / "later" / case if first.exists() else first
    shutil.rmtree(out, ignore_errors=True)
    words = [word.replace("@", str(out)) for word in shlex.split(CASES[case])]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([WAYFOLD, *words], cwd=folder, env=environment, capture_output=True)
    if done.returncode:
        return [f"exit status {done.returncode}: {done.stderr.decode()[-3000:]}"]
    return sorted({name for name, _ in hashes(first).items() ^ hashes(out).items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help=f"Default: {' '.join(CASES)}")
    given = parser.parse_args()
    folder, failed = given.folder.resolve(), False
    if not folder.exists():
        folder.mkdir(parents=True)
        write_inputs(folder)
    for case in given.cases or CASES:
        outcome = "unchanged" if (folder / "first" / case).exists() else "recorded"
        began, differing = time.monotonic(), run(case, folder)
        failed |= bool(differing)
        print(f"{case} ({time.monotonic() - began:.0f} s):", *differing or [outcome], flush=True)
    sys.exit(failed)

"""Stop each command with each signal at random moments, and check that it ends cleanly.

python benchmarks/signals.py [fit train ...] [--moments 20] [--at-once 3] [--seed 0]

A trial is clean if the exit status is 128 plus the signal, the output has no traceback, no process
and no temporary file is left, and none of the user's files has changed. Half of the signals go to
the process, and half to its whole group. Half of the trials replace an earlier output, which must
then be either untouched or wholly replaced. Of the trials that leave an unfinished run, the first,
the middle and the last for each command are resumed to their end (`--resumes`).

The moments begin once Python has reached wayfold's first line, which /proc shows. Before that, no
Python program has a say in how it ends.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet

from wayfold.envs.store import simulate_store

WAYFOLD = Path(sys.executable).with_name("wayfold")
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
MOST_SECONDS = 5
EXPERT = "wayfold.envs.experts:numbering"
WORLD = """
env_options = { size = 3, targets = [[0, 0], [2, 2]] }
max_episode_steps = 16
"""
LEARNING = """
trainer = "match"
learner = { batch_steps = 200, held_out_steps = 500, max_rounds = 1 }
dqn = { max_steps = 64, width = 16, evaluation_episodes = 2, test_episodes = 2 }
"""
CONFIGS = {
    "judge": WORLD,
    "train": WORLD + LEARNING,
    "compare": WORLD + LEARNING + "compare.seeds = 1",
    "sweep": WORLD + LEARNING + "sweep = { first_rung = 1, space.learner.dimension = [4] }",
    "embed": "max_steps = 200\nlearner = { blocks = 1, width = 8, dimension = 4 }",
}
# Each command's arguments and output, in an order in which each finds its inputs. `~` is the
# folder of the inputs, and `~/NAME/` holds what the command NAME wrote when it was left alone.
VISITS = "~/summarise/out/visits.parquet"
COMMANDS = {
    "summarise": ("~/tracks.parquet --cell 5", "visits.parquet"),
    "describe": ("~/tracks.parquet --cell 5", "run"),
    "audit": ("~/tracks.parquet --zones ~/zones.csv", "run"),
    "fit": (f"{VISITS} --chains 1 --sweeps 10", "run"),
    "embed": (VISITS, "run"),
    "predict": (f"~/fit/out/run {VISITS} --horizon 3", "next.parquet"),
    "label": (f"~/fit/out/run {VISITS}", "labels.csv"),
    "flows": (f"{VISITS} --after *", "flows.csv"),
    "diff": (f"{VISITS} {VISITS}", "run"),
    "judge": (f"--expert {EXPERT} --steps 5000", "batches"),
    "train": (f"--expert {EXPERT}", "run"),
    "compare": (f"--expert {EXPERT}", "run"),
    "sweep": (f"--expert {EXPERT}", "run"),
    "export": (f"~/train/out/run --expert {EXPERT}", "run"),
}
RESUMABLE = "fit", "embed", "train", "compare", "sweep"
USERS_FILES = "notes.txt", ".notes.partial", "checkpoints/epoch9.pt"
CRASH = re.compile(r"Traceback|\*\*\* SIG|PC: @|Exception|Error\b|KeyboardInterrupt|Fatal")


@dataclass
class Trial:
    inputs: Path
    folder: Path
    command: str
    stop: signal.Signals | None = None
    moment: float = 0
    to_group: bool = False
    replaces: bool = False
    seconds: float = 0
    """From the signal to the exit or, with no signal, from the start."""
    faults: tuple[str, ...] = ()

    @property
    def out(self):
        return self.folder / "out" / COMMANDS[self.command][1]

    @property
    def is_unfinished(self):
        return any(not (at.parent / "result.json").exists() for at in self.out.rglob("config.toml"))

    def run(self):
        """Gives False if the command ended before its signal was due."""
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / "tmp").mkdir(parents=True)
        if self.replaces:
            shutil.copytree(self.inputs / self.command / "out", self.folder / "out")
            for name in USERS_FILES:
                path = (self.out if self.out.is_dir() else self.out.parent) / name
                path.parent.mkdir(exist_ok=True)
                path.write_text("mine")
        before = files_in(self.folder)
        job = self.start(*["--overwrite"] * (self.replaces and self.command != "judge"))
        while job.poll() is None and not has_reached_wayfold(job.pid):
            time.sleep(0.001)
        began = time.monotonic()
        if self.stop:
            with suppress(subprocess.TimeoutExpired):
                if job.wait(self.moment) == 0:
                    self.seconds = time.monotonic() - began
                    return False
            began = time.monotonic()
            with suppress(ProcessLookupError):
                (os.killpg if self.to_group else os.kill)(job.pid, self.stop)
        try:
            job.wait(60 if self.stop else 900)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
        self.seconds = time.monotonic() - began
        self.faults = (
            *self.faults_of(job, 128 + self.stop if self.stop else 0),
            *self.harm(before),
        )
        return True

    def resume(self):
        before = files_in(self.folder)
        faults = [*self.faults_of(self.start("--resume"), 0)]
        faults += ["still unfinished"] * self.is_unfinished
        faults += [f"changed {path}" for path in changed(before, self.folder) if is_users(path)]
        self.faults += tuple(f"on resuming: {fault}" for fault in faults)

    def start(self, *flags):
        words = [word.replace("~", str(self.inputs)) for word in COMMANDS[self.command][0].split()]
        if self.command in CONFIGS:
            words += ["--config", self.inputs / f"{self.command}.toml"]
        variables = {"TMPDIR": str(self.folder / "tmp"), "TRIAL": str(self.folder)}
        with self.folder.with_suffix(".log").open("w") as log:
            return subprocess.Popen(
                [WAYFOLD, self.command, *words, "--out", self.out, *flags],
                cwd=self.folder,
                # Ray would write its processes' titles over the variable that marks them.
                env=os.environ | variables | {"SPT_NOENV": "1", "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def faults_of(self, job, status):
        if job.wait() != status:
            yield f"exit status {job.returncode}"
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                is_marked = process.environ().get("TRIAL") == str(self.folder)
                if is_marked or os.getsid(process.pid) == job.pid:
                    yield f"left the process {process.name()}"
                    process.kill()
        if CRASH.search(log := self.folder.with_suffix(".log").read_text()):
            yield f"printed {log[-1000:]}"
        left = [*(self.folder / "tmp").iterdir(), *self.folder.rglob("*.partial")]
        yield from (f"left {path}" for path in left if not is_users(path))

    def harm(self, before):
        if self.stop and self.seconds > MOST_SECONDS:
            yield f"took {self.seconds:.1f} s"
        differing = changed(before, self.folder)
        yield from (f"changed {path}" for path in differing if is_users(path))
        for folder in (self.folder / "out", *self.folder.glob("out/**/")):
            if folder.exists() and not any(folder.iterdir()):
                yield f"left the empty folder {folder}"
        if self.is_unfinished:
            if differing or self.command not in RESUMABLE:
                yield "left an unfinished run that it should not have"
        elif (result := self.out / "result.json").exists():
            listed = {"result.json", *json.loads(result.read_text())["files"]}
            found = [path for path in files_in(self.out) if not is_users(path)]
            if set(found) != {self.out / name for name in listed}:
                yield "left a run with other files than it lists"
            if {path in differing for path in found} == {True, False}:
                yield "left a run that is partly replaced"
        elif self.out.is_dir() and self.command != "judge":
            yield "left a folder that is no run"
        elif self.out.is_file():
            whole = self.inputs / self.command / "out" / self.out.name
            if self.out.read_bytes() != whole.read_bytes():
                yield "left a table that differs from the whole one"


def has_reached_wayfold(process):
    """Its first lines hold back signals. In a version that does not, NumPy's import will do."""
    with suppress(OSError):
        blocked = re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/{process}/status").read_text())
        return int(blocked[1], 16) or "numpy" in Path(f"/proc/{process}/maps").read_text()
    return True


def files_in(folder):
    """Any write or replacement changes a file's time of modification, even to the same bytes."""
    found = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
    return {path: (status.st_mtime_ns, status.st_mode) for path, status in found.items()}


def changed(before, folder):
    now = files_in(folder)
    return [path for path, stamp in before.items() if now.get(path) != stamp]


def is_users(path):
    return any(map(path.match, USERS_FILES))


def prepare(inputs, commands):
    """Write the inputs, and run each command that is needed once. That also compiles kernels."""
    pyarrow.parquet.write_table(simulate_store(24, rate=1), inputs / "tracks.parquet")
    (inputs / "zones.csv").write_text("name,x_min,y_min,x_max,y_max\na,0,0,20,20\nb,20,0,60,20\n")
    for command, text in CONFIGS.items():
        (inputs / f"{command}.toml").write_text(text)
    needed = set(commands)
    for command in reversed(COMMANDS):
        if command in needed:
            needed |= set(re.findall(r"~/(\w+)/", COMMANDS[command][0]))
    for command in filter(needed.__contains__, COMMANDS):
        (calm := Trial(inputs, inputs / command, command)).run()
        assert not calm.faults, (command, calm.faults)


def measure(command, inputs, work, options, pool):
    """Each signal's moments fall one in each equal part of the command's duration."""
    # It is timed under the same load as the trials will make.
    calm = [Trial(inputs, work / f"calm{number}", command) for number in range(options.at_once)]
    list(pool.map(Trial.run, calm))
    duration = max(trial.seconds for trial in calm)
    rng = np.random.default_rng([options.seed, *command.encode()])
    trials = [
        Trial(
            inputs,
            work / f"{stop.name}-{part}",
            command,
            stop,
            moment=duration * (part + rng.random()) / options.moments,
            to_group=rng.random() < 0.5,
            replaces=rng.random() < 0.5,
        )
        for part in range(options.moments)
        for stop in SIGNALS
    ]

    def run_until_hit(trial):
        share = trial.moment / duration
        while not trial.run():  # The command ran faster than when it was timed.
            trial.moment = 0.95 * share * trial.seconds

    list(pool.map(run_until_hit, trials))
    unfinished = [trial for trial in trials if trial.is_unfinished]
    picks = np.linspace(0, len(unfinished) - 1, min(options.resumes, len(unfinished)))
    list(pool.map(Trial.resume, [unfinished[round(pick)] for pick in picks]))

    cells = []
    for stop in SIGNALS:
        own = [trial for trial in trials if trial.stop == stop]
        clean, worst = sum(not one.faults for one in own), max(one.seconds for one in own)
        cells.append(f"{clean}/{len(own)}, {worst:.2f} s")
    print(f"| `{command}` | {duration:.1f} s | {' | '.join(cells)} | {len(picks)} |", flush=True)
    failed = [trial for trial in calm + trials if trial.faults]
    for trial in failed:
        print(f"{trial.stop!r} at {trial.moment:.2f} s:", *trial.faults, sep="\n  ", flush=True)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help=f"Default: {' '.join(COMMANDS)}")
    parser.add_argument("--moments", type=int, default=20, help="for each command and signal")
    parser.add_argument("--resumes", type=int, default=3, help="for each command")
    parser.add_argument("--at-once", type=int, default=3, help="trials side by side")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for stop in SIGNALS:  # Commands would inherit it if nohup or `&` had these ignored.
        signal.signal(stop, signal.default_int_handler)
    failed = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.at_once) as pool:
        (inputs := Path(folder, "inputs")).mkdir()
        prepare(inputs, options.commands or COMMANDS)
        before = files_in(inputs)
        print("Clean trials, and the most seconds from the signal to the exit.\n")
        print("| Command | Left alone | Ctrl-C | SIGTERM | SIGHUP | Resumed |\n" + "|---" * 6 + "|")
        for command in options.commands or COMMANDS:
            failed += measure(command, inputs, Path(folder, command), options, pool)
        assert files_in(inputs) == before, "An input has changed."
    sys.exit(bool(failed))

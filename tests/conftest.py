import errno
import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest


@pytest.fixture(scope="module")
def local_ray():
    """One real local Ray for a test module. Jobs find it running and leave it so."""
    from wayfold.distributed.runtime import ray_running

    with ray_running("local"):
        yield


@pytest.fixture(scope="session")
def wayfold_command():
    return str(Path(sys.executable).with_name("wayfold"))


@pytest.fixture
def run_wayfold(wayfold_command, tmp_path):
    """Run the installed command in the test's folder."""

    def run(*arguments):
        command = [wayfold_command, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    return run


@pytest.fixture
def on_a_full_disk(monkeypatch):
    """Run a job whose disk is full at each of these checkpoints, and resume it to its end."""
    from wayfold import WayfoldError
    from wayfold.storage import checkpoints

    def run(job, full_at):
        numbers, write = itertools.count(1), checkpoints.write_tensors

        def write_unless_full(*arguments):
            if next(numbers) in full_at:
                raise OSError(errno.ENOSPC, "No space left on device")
            write(*arguments)

        monkeypatch.setattr(checkpoints, "write_tensors", write_unless_full)
        for _ in full_at:
            with pytest.raises(WayfoldError, match=r"no room .* `resume=True`"):
                job(resume=True)
        return job(resume=True)

    return run


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def snippets(repository):
    """A page's shell commands as lists of words, and its Python blocks as text, in order."""

    def read(page):
        text = (repository / page).read_text().replace("\\\n", " ")
        for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
            lines = (shlex.split(line, comments=True) for line in block.splitlines())
            yield from [block] if language == "python" else filter(None, lines)

    return read


@pytest.fixture(scope="session")
def learn():
    """Learn an encoder without Ray. Return it with a function that scores it on new episodes."""
    from wayfold.algorithms.encoder.evaluation import batch_agreement
    from wayfold.algorithms.encoder.options import LearnerOptions
    from wayfold.algorithms.encoder.training import learn_encoder
    from wayfold.envs.experts import numbering
    from wayfold.experts.worker import ExpertWorker

    def run(make_env, expert=numbering, trainer="match", **options):
        env = make_env()
        worker = ExpertWorker.with_simulator(expert, env, np.random.default_rng(0))
        encoder = learn_encoder(
            lambda steps, explore=True: {
                "expert": worker.judge(worker.collect(steps, explore=explore))
            },
            (env.observation_space, env.action_space),
            trainer,
            LearnerOptions(**options),
            seed=0,
            log_metrics=lambda row: None,
        )

        def accuracy(env=env, expert=expert):
            tester = ExpertWorker.with_simulator(expert, env, np.random.default_rng(1))
            return batch_agreement(encoder, tester.judge(tester.collect(10_000))).accuracy

        return encoder, accuracy

    return run


@pytest.fixture(scope="session")
def grid_encoder(learn):
    return learn(lambda: gym.make("wayfold/Grid-v0"))[0]


@pytest.fixture(scope="session")
def random_episode():
    """The observations, actions and infos of one random walk."""

    def walk(env, seed=0):
        env.action_space.seed(seed)
        observation, info = env.reset(seed=seed)
        observations, actions, infos, ended = [observation], [], [info], False
        while not ended:
            actions.append(env.action_space.sample())
            observation, _, terminated, truncated, info = env.step(actions[-1])
            observations.append(observation)
            infos.append(info)
            ended = terminated or truncated
        return observations, actions, infos

    return walk

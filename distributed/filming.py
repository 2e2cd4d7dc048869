"""Frames of one episode of a trained agent, for the report.

Rendering runs in a Ray task, since a renderer that finds no display may end its process.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import ray
from ray.exceptions import RayError

from ..algorithms.actions import MASK_KEY
from ..algorithms.control.agent import Agent
from ..algorithms.episodes import Rollout
from ..envs.factory import EnvSource
from .serialisation import PickledWithModules

MAX_FRAMES, MAX_STEPS, MAX_SIDE, MAX_SECONDS = 12, 500, 240, 60
Film = Sequence[tuple[str, np.ndarray]]
"""Frames, each with a title."""


def film_episode(source: EnvSource, agent: Agent) -> Film:
    """Return some frames, or none if the environment neither renders nor shows an image."""
    if not (agent.policy and (source.renders or agent.encoder.inputs.layout.images)):
        return ()
    task = _film_in_task.remote(PickledWithModules((source.without_runners(), agent)))
    with suppress(RayError):
        return ray.get(task, timeout=MAX_SECONDS)
    ray.cancel(task, force=True)
    return ()


@ray.remote(num_cpus=0, max_retries=0)
def _film_in_task(pickled: PickledWithModules[tuple[EnvSource, Agent]]) -> Film:
    source, agent = pickled.open()
    if source.renders:
        rendering = replace(source, factory=partial(source.factory, render_mode="rgb_array"))
        for attempt in rendering, source:  # A factory may have chosen the mode itself.
            with suppress(Exception):
                return _film(attempt, agent, renders=True)
    return _film(source, agent, renders=False) if agent.encoder.inputs.layout.images else ()


def _film(source: EnvSource, agent: Agent, *, renders: bool) -> Film:
    """Play an episode to find its switches, and play it again to take the frames."""
    layout, frames = agent.encoder.inputs.layout, []
    with source.make() as env:
        if renders and env.render_mode != "rgb_array":
            raise ValueError("The environment does not render images.")
        played = Rollout.begin(env, 0)
        episode = played.episode
        agent.reset()
        while not played.ended and played.steps < MAX_STEPS:
            played.step(env, agent.act(episode.observations[-1], episode.infos[-1].get(MASK_KEY)))
        tasks = agent.tasks(episode.observations, episode.actions)
        switches = 1 + np.flatnonzero(np.diff(tasks))[: MAX_FRAMES // 2]
        spaced = np.linspace(0, played.steps, MAX_FRAMES - len(switches)).round()

        again = Rollout.begin(env, 0)
        for step in np.union1d(switches, spaced).astype(int):
            while again.steps < step and not again.ended:
                again.step(env, episode.actions[again.steps])
            if renders:
                frame = np.asarray(env.render(), np.uint8)
            else:
                frame = layout.frames(layout.row(again.episode.observations[-1]))[0]
            stride = max(frame.shape[:2]) // MAX_SIDE + 1
            frames.append((f"Step {step}, task {tasks[step]}", frame[::stride, ::stride].copy()))
    return frames

"""Example experts for wayfold's environments."""

import math
from functools import partial

from ..experts.expert import Expert
from .grid import reference_distance
from .office import TASKS, office_reward

# For any environment that puts its task in info["task"]. Neither knows what the other calls it.
numbering = Expert.from_task(
    lambda episode: [info["task"] for info in episode.infos], name="numbering"
)
naming = Expert.from_task(
    lambda episode: [f"stage {info['task']}" for info in episode.infos], name="naming"
)

# These hold a reward function, and nothing else.
dense = Expert.from_reward(lambda seen: math.exp(-reference_distance(seen)), name="dense")
sparse = Expert.from_reward(lambda seen: float(reference_distance(seen) == 0), name="sparse")
office1, office2, office3, office4 = (
    Expert.from_reward(partial(office_reward, task), name=f"office{task}") for task in TASKS
)

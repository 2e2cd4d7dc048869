"""Example experts for wayfold's environments."""

import math
from functools import partial

from ..experts.expert import Expert
from .grid import reference_distance
from .office import TASKS, office_reward

# These two work in any environment that puts its task in info["task"], and label it differently.
numbering = Expert.from_task(
    lambda episode: [info["task"] for info in episode.infos], name="numbering"
)
naming = Expert.from_task(
    lambda episode: [f"stage {info['task']}" for info in episode.infos], name="naming"
)

# This one has only the rewards of its own episodes.
observed = Expert.from_observed_rewards()

# These have only a reward function, from which they infer the tasks.
dense = Expert.from_reward(lambda history: math.exp(-reference_distance(history)), name="dense")
sparse = Expert.from_reward(lambda history: float(reference_distance(history) == 0), name="sparse")
office1, office2, office3, office4 = (
    Expert.from_reward(partial(office_reward, task), name=f"office{task}") for task in TASKS
)

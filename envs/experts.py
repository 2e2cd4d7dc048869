"""Example experts, for any environment that puts its task in `info["task"]`.

They agree on which steps share a task, and neither knows what the other calls it.
"""

from ..algorithms.experts.expert import Expert

numbering = Expert.from_task(
    lambda episode: [info["task"] for info in episode.infos], name="numbering"
)
naming = Expert.from_task(
    lambda episode: [f"stage {info['task']}" for info in episode.infos], name="naming"
)

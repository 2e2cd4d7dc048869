"""The expert for key_door.py. It has a file of its own, which only its own actor imports."""

import wayfold


def has_key(episode):
    seen = episode.observations
    return [0 in seen[: time + 1] for time in range(len(seen))]


expert = wayfold.Expert.from_task(has_key)

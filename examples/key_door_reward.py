"""An expert for key_door.py that has a private reward function, and knows nothing of tasks."""

import wayfold


def reward(seen):
    return 5.0 if seen[-1] == 8 and 0 in seen else -0.1


expert = wayfold.Expert.from_reward(reward)

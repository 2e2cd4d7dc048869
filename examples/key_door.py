"""An environment of your own: fetch the key at one end of a corridor, then open the door.

wayfold train --env key_door:KeyDoor --expert key_door_expert:expert --out runs/key-door
"""

import gymnasium as gym

KEY, DOOR = 0, 8


class KeyDoor(gym.Env):
    def __init__(self):
        self.observation_space = gym.spaces.Discrete(DOOR + 1)  # The position, but not the key.
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.has_key, self.steps = int(self.np_random.integers(1, DOOR)), False, 0
        return self.position, {}

    def step(self, action):
        self.position = min(max(self.position + (1 if action else -1), KEY), DOOR)
        self.has_key |= self.position == KEY
        self.steps += 1
        opened = self.has_key and self.position == DOOR
        return self.position, float(opened), opened, self.steps == 50, {}

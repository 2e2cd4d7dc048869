"""Counting an environment's steps in all processes, apart from those that only test a policy."""

from traceback import walk_stack

import gymnasium as gym

from wayfold.algorithms.control.evaluation import evaluate


class StepLog(gym.Wrapper):
    """Each step adds a letter to a file: t in a test of a policy, or else s."""

    def __init__(self, make, path):
        super().__init__(make())
        self.file = path.open("ab", buffering=0)

    def reset(self, **options):
        is_test = any(frame.f_code is evaluate.__code__ for frame, _ in walk_stack(None))
        self.letter = b"t" if is_test else b"s"
        return self.env.reset(**options)

    def step(self, action):
        self.file.write(self.letter)
        return self.env.step(action)


def counts(path):
    letters = path.read_bytes()
    return {"steps": letters.count(b"s"), "with its tests": len(letters)}

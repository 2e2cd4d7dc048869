"""A wayfold encoder under sb3-contrib's MaskablePPO. The wrapper passes `action_masks()` through.

pip install sb3-contrib
python maskable_ppo.py
"""

from key_door import DOOR, KEY, KeyDoor
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

import wayfold


class MaskedKeyDoor(KeyDoor):
    def action_masks(self):
        """Walking into a wall is not allowed."""
        return [self.position > KEY, self.position < DOOR]


if __name__ == "__main__":
    expert = "key_door_expert:expert"
    run = wayfold.train(MaskedKeyDoor, expert, policy="none", out="runs/masked", overwrite=True)
    envs = make_vec_env(lambda: wayfold.TaskAwareObservation(MaskedKeyDoor(), run), 2, seed=0)
    model = MaskablePPO("MlpPolicy", envs, n_steps=256, learning_rate=1e-3, seed=0).learn(6_000)
    mean, _ = evaluate_policy(model, envs, n_eval_episodes=50)
    print(f"Mean return: {mean:.2f}")

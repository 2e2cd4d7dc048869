"""A wayfold encoder under another RL library: PPO from Stable-Baselines3, in two processes.

pip install stable-baselines3
wayfold train --env key_door:KeyDoor --expert key_door_expert:expert --policy none --out runs/key
python stable_baselines.py runs/key
"""

import sys

from key_door import KeyDoor
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv

import wayfold

if __name__ == "__main__":
    encoder = wayfold.load(sys.argv[1]).encoder

    def make_env():
        return wayfold.TaskAwareObservation(KeyDoor(), encoder)

    check_env(make_env())
    envs = make_vec_env(make_env, n_envs=2, seed=0, vec_env_cls=SubprocVecEnv)
    model = PPO("MlpPolicy", envs, n_steps=256, learning_rate=1e-3, seed=0).learn(6_000)
    mean, _ = evaluate_policy(model, envs, n_eval_episodes=50)
    envs.close()
    print(f"Mean return: {mean:.2f}")

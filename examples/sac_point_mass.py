"""A wayfold encoder under Stable-Baselines3's SAC, with continuous actions.

pip install stable-baselines3
python sac_point_mass.py
"""

import gymnasium as gym
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import wayfold

ENV, OPTIONS = "wayfold/PointMass-v0", {"targets": [[-0.3, 0], [0.3, 0]]}

if __name__ == "__main__":
    expert = "wayfold.envs.experts:numbering"
    config = {"env_options": OPTIONS, "learner": {"max_rounds": 4}}
    run = wayfold.train(ENV, expert, policy="none", config=config, out="runs/mass", overwrite=True)

    def make_env():
        return wayfold.TaskAwareObservation(gym.make(ENV, **OPTIONS), run, binned=True)

    envs = make_vec_env(make_env, n_envs=8, seed=0)
    settings = {"gamma": 0.95, "learning_rate": 2e-3, "tau": 0.04, "ent_coef": "auto_0.01"}
    model = SAC("MlpPolicy", envs, **settings, policy_kwargs={"net_arch": [64, 64]}, seed=0)
    mean, _ = evaluate_policy(model.learn(20_000), envs, n_eval_episodes=16)
    print(f"Mean return: {mean:.2f}")

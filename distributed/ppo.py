"""RLlib's proximal policy optimisation (Schulman et al., 2017), with advantages by GAE.

Some episodes begin by replaying a way to a rare task. Those steps are not the policy's own, so they
are left out of the updates.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID, Columns

from ..algorithms.control.replay import ReplayBatch
from .rllib import MASKS, LeanLearner, RlAlgorithm, Tensors, masked, masked_share_loss, to_numpy

STEPS_PER_ITERATION = 1_024
GAE_LAMBDA, CLIP, MAX_GRADIENT_NORM = 0.9, 0.2, 0.5
INITIAL_LOG_DEVIATION = -0.5


class Ppo(RlAlgorithm):
    """Every environment samples from the policy."""

    name, has_joint_actions, max_gradient_norm = "ppo", False, MAX_GRADIENT_NORM

    def train(self) -> None:
        steps, is_on_policy = self._collect()
        self.steps += STEPS_PER_ITERATION
        if is_on_policy.sum() < 2:
            return
        with torch.no_grad():
            targets, advantages = self._advantages(steps)
            advantages = (advantages - advantages[is_on_policy].mean()) / (
                advantages[is_on_policy].std() + 1e-8
            )
            columns = {Columns.OBS: steps.observations, Columns.ACTIONS: steps.actions}
            columns |= {Columns.VALUE_TARGETS: targets, Columns.ADVANTAGES: advantages}
            columns |= {} if steps.masks.all() else {MASKS: steps.masks}
            batch = {name: self._tensor(values[is_on_policy]) for name, values in columns.items()}
            outputs = self.module.forward_exploration(batch)
            if MASKS in batch:
                self._apply_masks(outputs, batch)
            batch[Columns.ACTION_DIST_INPUTS] = inputs = outputs[Columns.ACTION_DIST_INPUTS]
            distribution = self.module.get_exploration_action_dist_cls().from_logits(inputs)
            batch[Columns.ACTION_LOGP] = distribution.logp(batch[Columns.ACTIONS])

        count = int(is_on_policy.sum())
        for _ in range(self._options.epochs):
            order = self._tensor(self._rng.permutation(count))
            for rows in order.tensor_split(max(round(count / self._options.batch_size), 1)):
                self._update({name: values[rows] for name, values in batch.items()})

    def _collect(self) -> tuple[ReplayBatch, np.ndarray]:
        """Return steps, (time, envs, ...), and whether each action was the policy's own."""
        policy, rng, actions = self.policy(), self._rng, self.actions
        deviations = np.exp(to_numpy(self.module.pi.log_std)) if actions.is_continuous else None

        def sample(inputs: np.ndarray, memories: np.ndarray, masks: np.ndarray) -> tuple[Any, Any]:
            outputs = policy.outputs(inputs)
            if deviations is None:
                return actions.best(outputs + rng.gumbel(size=outputs.shape), masks), memories
            return outputs + deviations * rng.standard_normal(outputs.shape, np.float32), memories

        taken, is_on_policy = [], []
        for _ in range(STEPS_PER_ITERATION // len(self._envs)):
            is_on_policy.append(~self.explorer.are_replaying)
            taken.append(self.explorer.step(sample))
        fields = zip(*self._with_rewards(taken), strict=True)
        return ReplayBatch(*map(np.array, fields)), np.array(is_on_policy)

    def _advantages(self, steps: ReplayBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the values' targets and the advantages, bootstrapping past a time limit."""
        values, next_values = (
            to_numpy(self.module.compute_values({Columns.OBS: self._tensor(observations)}))
            for observations in (steps.observations, steps.next_observations)
        )
        gamma, rewards = self._options.gamma, steps.rewards / (self.reward_scale or 1)
        advantages = (rewards + gamma * next_values * ~steps.terminated - values).astype(np.float32)
        for time in reversed(range(len(advantages) - 1)):
            advantages[time] += gamma * GAE_LAMBDA * ~steps.ended[time] * advantages[time + 1]
        return values + advantages, advantages

    def _epsilons(self, count: int) -> Sequence[float | None]:
        return [0] * count

    def _build_learner(self) -> Any:
        options, is_continuous = self._options, self.actions.is_continuous
        config = PPOConfig()
        config.training(clip_param=CLIP, use_kl_loss=False, vf_loss_coeff=0.5, vf_clip_param=np.inf)
        config.training(entropy_coeff=0.0 if is_continuous else options.entropy_bonus)
        model = {"vf_share_layers": False, "free_log_std": is_continuous}
        learner = self._learner_from(config, DefaultPPOTorchRLModule, _LeanPpoLearner, **model)
        # The first policy hardly depends on the observation (Andrychowicz et al., 2021).
        for name, parameter in learner.module[DEFAULT_MODULE_ID].pi.named_parameters():
            parameter.data = 0.01 * parameter.data + INITIAL_LOG_DEVIATION * (name == "log_std")
        return learner

    def _acting_networks(self) -> Sequence[torch.nn.Module]:
        return self.module.encoder.actor_encoder, self.module.pi

    def _apply_masks(self, outputs: Tensors, batch: Tensors) -> torch.Tensor:
        logits = outputs[Columns.ACTION_DIST_INPUTS]
        outputs[Columns.ACTION_DIST_INPUTS] = masked(logits, batch[MASKS])
        return 0.1 * masked_share_loss(logits, batch[MASKS], self.actions.sizes)


class _LeanPpoLearner(LeanLearner, PPOTorchLearner):
    pass

"""RLlib's soft actor-critic (Haarnoja et al., 2018), for real numbers or for choices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from ray.rllib.algorithms.sac import SACConfig, sac_learner
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.models.base import ENCODER_OUT

from ..algorithms.control.exploration import ActingPolicy
from .rllib import (
    MASKS,
    NEXT_MASKS,
    LeanLearner,
    ReplayAlgorithm,
    Tensors,
    masked,
    masked_share_loss,
)

INITIAL_TEMPERATURE = 0.01
"""In units of the largest reward. More would drown a sparse reward in the bonus for entropy."""
ENTROPY_SHARE = 0.2
"""For choices, the temperature is tuned to keep this share of a uniform policy's entropy."""


class Sac(ReplayAlgorithm):
    """Three quarters of the environments sample from the policy, and the others explore."""

    name = "sac"
    q_networks = 2

    def _epsilons(self, count: int) -> Sequence[float | None]:
        return [None if index % 4 == 3 else 0 for index in range(count)]

    def _build_learner(self) -> Any:
        sizes = self.actions.sizes
        entropy = float(ENTROPY_SHARE * np.log(sizes[0]) if sizes else -self.actions.low.size)
        config = SACConfig().training(initial_alpha=INITIAL_TEMPERATURE, target_entropy=entropy)
        return self._learner_from(config, _SacModule, _LeanSacLearner)

    def _acting_networks(self) -> Sequence[torch.nn.Module]:
        return self.module.pi_encoder, self.module.pi

    def _behaviour(self) -> ActingPolicy:
        policy, rng = self.policy(), self._rng

        def sample(inputs: np.ndarray, memories: np.ndarray, masks: np.ndarray) -> tuple[Any, Any]:
            outputs = policy.outputs(inputs)
            if not self.actions.is_continuous:
                return self.actions.best(outputs + rng.gumbel(size=outputs.shape), masks), memories
            means, log_deviations = np.split(outputs, 2, axis=-1)
            noise = rng.standard_normal(means.shape, np.float32)
            return np.tanh(means + np.exp(log_deviations.clip(max=2)) * noise), memories

        return sample

    def _tensors(self) -> dict[str, torch.Tensor]:
        temperature = self._learner.curr_log_alpha[DEFAULT_MODULE_ID]
        return {**super()._tensors(), "log_temperature": temperature}

    def _apply_masks(self, outputs: Tensors, batch: Tensors) -> torch.Tensor:
        logits = outputs[sac_learner.ACTION_LOG_PROBS]
        for probs, log_probs, masks in (
            (sac_learner.ACTION_PROBS, sac_learner.ACTION_LOG_PROBS, MASKS),
            (sac_learner.ACTION_PROBS_NEXT, sac_learner.ACTION_LOG_PROBS_NEXT, NEXT_MASKS),
        ):
            outputs[log_probs] = masked(outputs[log_probs], batch[masks]).log_softmax(dim=-1)
            outputs[probs] = outputs[log_probs].exp()
        return 0.01 * masked_share_loss(logits, batch[MASKS], self.actions.sizes)


class _CriticEncoder(torch.nn.Module):
    """Two layers on the observation and the action. RLlib's own encoder is slower."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        first, second = torch.nn.Linear(inputs, width), torch.nn.Linear(width, width)
        self.layers = torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU())

    def forward(self, batch: Tensors) -> Tensors:
        inputs = torch.cat([batch[Columns.OBS], batch[Columns.ACTIONS]], dim=-1)
        return {ENCODER_OUT: self.layers(inputs)}


class _SacModule(DefaultSACTorchRLModule):
    def setup(self) -> None:
        super().setup()
        module: Any = self
        if isinstance(module.action_space, Box):
            inputs = module.observation_space.shape[0] + module.action_space.shape[0]
            width = module.model_config["fcnet_hiddens"][-1]
            self.qf_encoder, self.qf_twin_encoder = (
                _CriticEncoder(inputs, width) for _ in range(2)
            )
        # RLlib takes the log of a softmax, which is infinite for logits that lie far apart.
        module.pi.register_forward_hook(lambda _, __, outputs: outputs.clamp(-30, 30))


class _LeanSacLearner(LeanLearner, SACTorchLearner):  # type: ignore[misc]
    pass

"""RLlib's double and dueling DQN, with advantage learning (Bellemare et al., 2016).

It acts by the target network, a running average that lacks the trained one's jitter.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_learner import QF_NEXT_PREDS, QF_PREDS, QF_TARGET_NEXT_PREDS
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core import Columns
from ray.rllib.core.models.base import ENCODER_OUT

from ..algorithms.control.exploration import ActingPolicy
from ..algorithms.control.replay import ReplayBatch
from .rllib import (
    MASKS,
    NEXT_MASKS,
    LeanLearner,
    ReplayAlgorithm,
    Tensors,
    masked,
    to_numpy,
)

EPSILONS = 0.6, 0.02
"""Half of the environments each keep one of this range, as in Ape-X (Horgan et al., 2018)."""
MASKED_MARGIN = 0.05
"""A masked action's value is trained to trail the best by this share of the largest reward."""
LSTM_SIZE = 64


class Dqn(ReplayAlgorithm):
    """DQN with a feed-forward network."""

    name = "dqn"

    def _epsilons(self, count: int) -> Sequence[float | None]:
        return [*np.geomspace(*EPSILONS, count // 2), *[None] * (count - count // 2)]

    def _build_learner(self, **model: Any) -> Any:
        return self._learner_from(DQNConfig(), _DqnModule, _LeanDqnLearner, **model)

    def _acting_networks(self) -> Sequence[torch.nn.Module]:
        (_, encoder), (_, advantages), _ = self.module.get_target_network_pairs()
        return encoder, advantages  # The value head changes no action.

    def _behaviour(self) -> ActingPolicy:
        return self.greedy()

    def _update(self, batch: Tensors) -> None:
        if penalty := self._options.regret_penalty:
            with torch.no_grad():
                values = self.module.forward_target(batch)[QF_PREDS]
                best = (masked(values, batch[MASKS]) if MASKS in batch else values).amax(dim=-1)
                taken = values.gather(-1, batch[Columns.ACTIONS][..., None])[..., 0]
                batch[Columns.REWARDS] = batch[Columns.REWARDS] - penalty * (best - taken)
        super()._update(batch)

    def _apply_masks(self, outputs: Tensors, batch: Tensors) -> torch.Tensor:
        outputs[QF_NEXT_PREDS] = masked(outputs[QF_NEXT_PREDS], batch[NEXT_MASKS])
        values = outputs[QF_PREDS]
        best = masked(values.detach(), batch[MASKS]).amax(dim=-1, keepdim=True)
        return ((values - best + MASKED_MARGIN).relu() * ~batch[MASKS]).square().sum(-1).mean()


class RecurrentDqn(Dqn):
    """DQN with an LSTM, which `compare` trains as a baseline. It has no NumPy copy."""

    memory_size, sequence_length = 2 * LSTM_SIZE, 16

    def greedy(self) -> ActingPolicy:
        @torch.no_grad()
        def act(inputs: np.ndarray, memories: np.ndarray, masks: np.ndarray) -> tuple[Any, Any]:
            state = _lstm_state(self._tensor(memories))
            batch = {Columns.OBS: self._tensor(inputs)[:, None], Columns.STATE_IN: state}
            outputs = self.module.forward_target(batch)
            state = outputs[Columns.STATE_OUT]
            memories = to_numpy(torch.cat([state["h"], state["c"]], dim=-1)[:, 0])
            return self.actions.best(to_numpy(outputs[QF_PREDS][:, 0]), masks), memories

        return act

    def _build_learner(self, **model: Any) -> Any:
        layers = dict.fromkeys(("fcnet_hiddens", "head_fcnet_hiddens"), (self._options.width,))
        lstm = {"lstm_cell_size": LSTM_SIZE, "max_seq_len": self.sequence_length}
        return super()._build_learner(use_lstm=True, **layers, **lstm)

    def _columns(self, steps: ReplayBatch, are_valid: np.ndarray) -> dict[str, np.ndarray]:
        return super()._columns(steps, are_valid) | {
            Columns.LOSS_MASK: are_valid,
            Columns.STATE_IN: steps.memories[:, :, 0],
            Columns.NEXT_STATE_IN: steps.next_memories[:, :, 0],
        }

    def _update(self, batch: Tensors) -> None:
        names = Columns.STATE_IN, Columns.NEXT_STATE_IN
        super()._update(batch | {name: _lstm_state(batch[name]) for name in names})


class _DqnModule(DefaultDQNTorchRLModule):
    """RLlib's own also takes gradients through the next observations, though they are all zero."""

    def _forward_train(self, batch: Tensors, **_: Any) -> Tensors:
        following = {Columns.OBS: batch[Columns.NEXT_OBS]}
        if Columns.NEXT_STATE_IN in batch:
            following[Columns.STATE_IN] = batch[Columns.NEXT_STATE_IN]
        with torch.no_grad():
            outputs = {
                QF_NEXT_PREDS: self.compute_q_values(following)[QF_PREDS],
                QF_TARGET_NEXT_PREDS: self.forward_target(following)[QF_PREDS],
            }
        return outputs | self.compute_q_values(batch)

    def _qf_forward_helper(self, batch: Tensors, encoder: Any, head: Any) -> Tensors:
        outputs = encoder(batch)
        advantages, values = (head[name](outputs[ENCODER_OUT]) for name in ("af", "vf"))
        return outputs | {QF_PREDS: advantages + (values - advantages.mean(-1, keepdim=True))}


class _LeanDqnLearner(LeanLearner, DQNTorchLearner):
    pass


def _lstm_state(memories: torch.Tensor) -> dict[str, torch.Tensor]:
    """Split memories, (batch, 2 * LSTM_SIZE), into the LSTM's hidden and cell states."""
    return dict(zip("hc", memories[:, None].chunk(2, dim=-1), strict=True))

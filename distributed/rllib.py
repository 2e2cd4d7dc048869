"""What DQN, PPO and SAC share: RLlib's learner, fed from wayfold's own explorer and replay buffer.

The networks and the losses are RLlib's. Its env runners and episode buffers are
not used: they take most of its time, and can neither replay action sequences nor weight rare steps.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.metrics import TD_ERROR_KEY
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from ..algorithms.actions import FORBIDDEN, ActionMap
from ..algorithms.adam import Adam
from ..algorithms.control import exploration
from ..algorithms.control.counterfactuals import Counterfactuals
from ..algorithms.control.exploration import ActingPolicy, TaskAwareEnv
from ..algorithms.control.policies import NetworkPolicy
from ..algorithms.control.replay import ReplayBatch, ReplayBuffer
from .ray_private import silence_rllib

STEPS_PER_ITERATION = 512
MAX_REFILL_STEPS = 65_536
UPDATES_PER_TARGET = 4

Tensors = dict[str, Any]
"""A minibatch, or a network's outputs, under RLlib's names."""
MASKS, NEXT_MASKS = "masks", "next_masks"
"""A minibatch has these only if some action in it is masked."""
ARE_RANDOM = "are_random"
"""A minibatch has this only if chance decides the outcome of some replayed step."""


class RlAlgorithm(ABC):
    """A policy in training. The arguments after `rng` are as in `PolicyTraining`."""

    name: ClassVar[str]
    has_joint_actions: ClassVar[bool] = True
    """Whether it takes all the columns of a MultiDiscrete action as one choice."""
    q_networks: ClassVar[int] = 1
    """How many Q-networks' losses RLlib adds up. It reports the mean of their TD errors."""
    memory_size, max_gradient_norm = 0, np.inf

    def __init__(
        self,
        envs: Sequence[TaskAwareEnv],
        options: Any,
        rng: np.random.Generator,
        fetch_rewards: exploration.RewardFetcher | None = None,
        counterfactuals: Counterfactuals | None = None,
        warm_start: Sequence[exploration.ActionSequence] = (),
    ) -> None:
        self._envs, self._options, self._rng = envs, options, rng
        self._fetch_rewards = fetch_rewards
        self.counterfactuals = counterfactuals or Counterfactuals()
        self.actions = ActionMap.of(envs[0].action_space, is_joint=self.has_joint_actions)
        self.explorer = exploration.ParallelExplorer(
            envs, self._epsilons(len(envs)), self.actions, self.memory_size, rng, warm_start
        )
        self.steps = 0
        self.reward_scale = 0.0
        """The largest absolute reward so far, by which all rewards are divided."""
        silence_rllib()
        self._learner = self._build_learner()
        self.module: Any = self._learner.module[DEFAULT_MODULE_ID]
        self._device = next(self.module.parameters()).device
        self._optimiser = Adam(self._tensors().values(), self.max_gradient_norm)

    @abstractmethod
    def train(self) -> None:
        """Run one iteration: collect some steps, and update the networks."""

    def policy(self) -> NetworkPolicy:
        """Return a NumPy copy of the network that acts."""
        parts = (part for network in self._acting_networks() for part in network.modules())
        linear = [part for part in parts if isinstance(part, torch.nn.Linear)]
        layers = [(to_numpy(layer.weight), to_numpy(layer.bias)) for layer in linear]
        return NetworkPolicy(layers, self.actions, self.name)

    def greedy(self) -> ActingPolicy:
        """Return the policy as it stands, with no exploration."""
        return self.policy().greedy

    def is_optimal(self) -> bool:
        """Whether the steps so far show the whole MDP, and the policy is optimal in it."""
        mdp = self.counterfactuals.mdp(sum(self.actions.sizes))
        return mdp is not None and mdp.is_optimal(
            self.policy().act(mdp.inputs), self._options.gamma
        )

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return a copy of the weights of all the networks."""
        return {name: to_numpy(tensor) for name, tensor in self._tensors().items()}

    @torch.no_grad()
    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(torch.tensor(weights[name]))

    def resume(self, steps: int, reward_scale: float) -> None:
        """Go on after `steps` of an earlier training."""
        self.steps, self.reward_scale = steps, reward_scale

    @abstractmethod
    def _epsilons(self, count: int) -> Sequence[float | None]:
        """Return how each environment explores, as `ParallelExplorer` takes it."""

    @abstractmethod
    def _build_learner(self) -> Any:
        """Return RLlib's learner, from `_learner_from`."""

    @abstractmethod
    def _acting_networks(self) -> Sequence[torch.nn.Module]:
        """Return the networks that lead from an observation to an action, in order."""

    @abstractmethod
    def _apply_masks(self, outputs: Tensors, batch: Tensors) -> torch.Tensor:
        """Take masked actions out of the `outputs`. Return a loss for having favoured them.

        That loss lets the saved policy avoid them even if it is not given the mask.
        """

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self.module.state_dict(keep_vars=True)

    def _learner_from(self, config: Any, module: type, learner: type, **model: Any) -> Any:
        """Build RLlib's learner by itself, without an algorithm or env runners around it."""
        hidden: dict[str, Any] = {
            "fcnet_hiddens": [self._options.width] * 2,
            "head_fcnet_hiddens": [],
        }
        model_config = DefaultModelConfig(fcnet_activation="relu", **hidden | model)
        spaces = self._envs[0].observation_space, self.actions.space
        # No layer has a training mode, so setting one at each update is skipped.
        modeless = type(module.__name__, (module,), {"train": lambda self, mode=True: self})
        return (
            config.rl_module(
                rl_module_spec=RLModuleSpec(modeless, *spaces), model_config=model_config
            )
            .learners(learner_class=learner, num_gpus_per_learner=int(torch.cuda.is_available()))
            .training(gamma=self._options.gamma)
            .build_learner(spaces={DEFAULT_MODULE_ID: spaces})
        )

    def _with_rewards(self, taken: list[ReplayBatch]) -> list[ReplayBatch]:
        """Fill in the reward expert's rewards, if there is one, and update `reward_scale`."""
        if self._fetch_rewards:
            pairs = zip(taken, np.column_stack(self._fetch_rewards(self._envs)), strict=True)
            taken = [steps._replace(rewards=rewards) for steps, rewards in pairs]
        self.reward_scale = max(self.reward_scale, np.abs([it.rewards for it in taken]).max())
        return taken

    def _update(self, batch: Tensors) -> None:
        """Do what the learner's `update` does for one minibatch, with one backward pass."""
        outputs = self.module.forward_train(batch)
        penalty = self._apply_masks(outputs, batch) if MASKS in batch else 0
        loss = self._learner.compute_loss_for_module(
            module_id=DEFAULT_MODULE_ID, config=self._learner.config, batch=batch, fwd_out=outputs
        )
        if ARE_RANDOM in batch:
            # On those steps, this term turns each Q-network's Huber loss into the squared error.
            excess = (self._learner.metrics.td_errors - 1).relu()
            penalty = penalty + self.q_networks * (excess.square() * batch[ARE_RANDOM]).mean() / 2
        self._optimiser.step(loss + penalty, self._options.learning_rate)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


class ReplayAlgorithm(RlAlgorithm):
    """An algorithm that learns from a replay buffer. Half of an update may be counterfactual."""

    sequence_length = 1
    _replay: ReplayBuffer | None = None
    _updates = 0

    def train(self) -> None:
        replay, options = self._collect(), self._options
        self.steps += STEPS_PER_ITERATION
        updates = STEPS_PER_ITERATION // options.steps_per_update
        size = options.batch_size // self.sequence_length
        batches, are_valid, are_random = replay.sample(
            (updates, size), self.sequence_length, self._rng
        )
        if self.counterfactuals.is_sound:
            counterfactual = self.counterfactuals.sample((updates, size // 2, 1), self._rng, replay)
            for field, values in zip(batches, counterfactual, strict=True):
                field[:, : size // 2] = values
        columns = self._columns(batches, are_valid)
        if are_random.any():
            columns[ARE_RANDOM] = are_random
        if self.sequence_length == 1:
            columns = {name: values[:, :, 0] for name, values in columns.items()}
        tensors = {name: self._tensor(values) for name, values in columns.items()}
        for update in range(updates):
            self._update({name: values[update] for name, values in tensors.items()})
            self._updates += 1
            if self._updates % UPDATES_PER_TARGET == 0:
                self._update_targets()

    def resume(self, steps: int, reward_scale: float) -> None:
        """The replay was not saved, so refill it."""
        super().resume(steps, reward_scale)
        for _ in range(min(steps, MAX_REFILL_STEPS) // STEPS_PER_ITERATION):
            self._collect()

    @abstractmethod
    def _behaviour(self) -> ActingPolicy:
        """Return the policy that collects the next steps."""

    @torch.no_grad()
    def _update_targets(self) -> None:
        """Polyak averaging in place. RLlib's own way copies each network's state twice."""
        for trained, target in self.module.get_target_network_pairs():
            for source, average in zip(trained.parameters(), target.parameters(), strict=True):
                average.lerp_(source, self._options.tau)

    def _collect(self) -> ReplayBuffer:
        policy, rounds = self._behaviour(), STEPS_PER_ITERATION // len(self._envs)
        played = [
            (self.explorer.seeds_and_times, self.explorer.step(policy)) for _ in range(rounds)
        ]
        taken = self._with_rewards([steps for _, steps in played])
        self._replay = self._replay or ReplayBuffer(taken[0])
        for (seeds_and_times, _), steps in zip(played, taken, strict=True):
            self.counterfactuals.add(steps)
            self._replay.add(steps, seeds_and_times)
        return self._replay

    def _columns(self, steps: ReplayBatch, are_valid: np.ndarray) -> dict[str, np.ndarray]:
        """Convert sequences, (updates, batch, length, ...), to what RLlib's losses read."""
        ones = np.ones(are_valid.shape, dtype=np.float32)
        masks = {MASKS: steps.masks, NEXT_MASKS: steps.next_masks}
        masks = {name: values | ~are_valid[..., None] for name, values in masks.items()}
        return {
            Columns.OBS: steps.observations,
            Columns.ACTIONS: steps.actions,
            Columns.REWARDS: (steps.rewards / (self.reward_scale or 1)).astype(np.float32),
            Columns.NEXT_OBS: steps.next_observations,
            Columns.TERMINATEDS: steps.terminated,
            "n_step": ones,
            "weights": ones,
            **({} if all(values.all() for values in masks.values()) else masks),
        }


class _TdErrorLogger(MetricsLogger):
    """Keeps the latest absolute TD errors alone. RLlib's other metrics slow every update."""

    td_errors: torch.Tensor

    def log_value(self, key: Any, value: Any, *_: Any, **__: Any) -> None:
        if key == (DEFAULT_MODULE_ID, TD_ERROR_KEY):
            self.td_errors = value

    def log_dict(self, *_: Any, **__: Any) -> None:
        pass


class LeanLearner(TorchLearner):
    """One of RLlib's learners without metrics or optimisers. `RlAlgorithm` has the optimiser."""

    def build(self) -> None:
        super().build()
        self.metrics = _TdErrorLogger()

    def configure_optimizers_for_module(self, module_id: Any, config: Any = None) -> None:
        pass


def masked(scores: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    return scores.masked_fill(~masks, FORBIDDEN)


def masked_share_loss(logits: torch.Tensor, masks: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """Return the mean of minus the log probability that a draw from the logits is allowed."""
    pairs = zip(logits.split(sizes, -1), masked(logits, masks).split(sizes, -1), strict=True)
    return torch.stack([whole.logsumexp(-1) - kept.logsumexp(-1) for whole, kept in pairs]).mean()


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()

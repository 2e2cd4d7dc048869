"""DQN with RLlib's learner, fed from wayfold's own explorer and replay buffer.

The network, the double and dueling loss, and the target updates are RLlib's. Its env runners and
episode buffers are not used: they take most of its time, and can neither replay action sequences
nor weight rare steps. Rewards are shaped by advantage learning (Bellemare et al., 2016).
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_learner import QF_PREDS
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from ..algorithms.control import exploration
from ..algorithms.control.exploration import NUM_ENVS, TaskAwareEnv
from ..algorithms.control.options import DqnOptions
from ..algorithms.control.policies import QPolicy
from ..algorithms.control.replay import CounterfactualReplay, ReplayBatch, ReplayBuffer
from .ray_private import silence_rllib

STEPS_PER_ITERATION = 512
MAX_REFILL_STEPS = 65_536
UPDATES_PER_TARGET = 4
LSTM_SIZE = 64
SEQUENCE_LENGTH = 16


class Dqn:
    """A Q network in training on NUM_ENVS environments. It is feed-forward, or else an LSTM.

    The arguments from `recurrent` on are as in `DqnTraining`.
    """

    def __init__(
        self,
        envs: Sequence[TaskAwareEnv],
        options: DqnOptions,
        rng: np.random.Generator,
        recurrent: bool,
        fetch_rewards: exploration.RewardFetcher | None = None,
        task_columns: int = 0,
        warm_start: Sequence[exploration.ActionSequence] = (),
    ) -> None:
        self._envs, self._options, self._rng = envs, options, rng
        self._fetch_rewards = fetch_rewards
        self.memory_size = 2 * LSTM_SIZE if recurrent else 0
        self.explorer = exploration.ParallelExplorer(envs, self.memory_size, rng, warm_start)
        self.counterfactuals = CounterfactualReplay(task_columns)
        self._replay: ReplayBuffer | None = None
        self.steps = self._updates = 0
        self.reward_scale = 0.0
        """The largest absolute reward so far, by which all rewards are divided."""
        self._learner = _build_learner(envs[0], options, recurrent)
        self.module: Any = self._learner.module[DEFAULT_MODULE_ID]

    def train(self) -> None:
        """Run one iteration: collect STEPS_PER_ITERATION steps, then update from the replay."""
        self._collect()
        self.steps += STEPS_PER_ITERATION
        assert self._replay is not None
        length = SEQUENCE_LENGTH if self.memory_size else 1
        updates = STEPS_PER_ITERATION // self._options.steps_per_update
        size = self._options.batch_size // length
        batches, masks = self._replay.sample((updates, size), length, self._rng)
        if self.counterfactuals.is_sound:
            counterfactual = self.counterfactuals.sample((updates, size // 2, 1), self._rng)
            for field, values in zip(batches, counterfactual, strict=True):
                field[:, : size // 2] = values
        for *fields, mask in zip(*batches, masks, strict=True):
            self._updates += 1
            self._learner.take_step(self._rllib_batch(ReplayBatch(*fields), mask), self._updates)
        self._learner.metrics.reduce()  # Nothing reads RLlib's metrics, but they must not pile up.

    @torch.no_grad()
    def greedy(self, inputs: np.ndarray, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Act by the target network, a running average that lacks the trained one's jitter."""
        batch: dict[str, Any] = {Columns.OBS: torch.from_numpy(inputs)}
        if self.memory_size:
            batch = {Columns.OBS: batch[Columns.OBS][:, None], Columns.STATE_IN: _lstm(memories)}
        outputs = self.module.forward_target(batch)
        if self.memory_size:
            state = outputs[Columns.STATE_OUT]
            memories = torch.cat([state["h"], state["c"]], dim=-1)[:, 0].numpy()
        return outputs[QF_PREDS].argmax(dim=-1).flatten().numpy(), memories

    def is_optimal(self) -> bool:
        """Whether the steps so far show the whole MDP, and the policy is optimal in it."""
        if not (mdp := self.counterfactuals.mdp(int(self._envs[0].action_space.n))):
            return False
        return mdp.is_optimal(self.q_policy().act(mdp.inputs), self._options.gamma)

    def q_policy(self) -> QPolicy:
        """Copy the feed-forward target network, without the value head, which changes no action."""
        (_, encoder), (_, advantages), _ = self.module.get_target_network_pairs()
        parts = [*encoder.modules(), *advantages.modules()]
        linear = [part for part in parts if isinstance(part, torch.nn.Linear)]
        layers = [(_to_numpy(layer.weight), _to_numpy(layer.bias)) for layer in linear]
        return QPolicy(layers, int(self._envs[0].action_space.start))

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return a copy of the weights of the trained network and of the target network."""
        return {name: _to_numpy(tensor) for name, tensor in self.module.state_dict().items()}

    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        self.module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    def resume(self, steps: int, reward_scale: float) -> None:
        """Go on after `steps` of an earlier training. Its replay was not saved, so refill that."""
        self.steps, self.reward_scale = steps, reward_scale
        for _ in range(min(steps, MAX_REFILL_STEPS) // STEPS_PER_ITERATION):
            self._collect()

    def _collect(self) -> None:
        taken = [self.explorer.step(self.greedy) for _ in range(STEPS_PER_ITERATION // NUM_ENVS)]
        if self._fetch_rewards:
            pairs = zip(taken, np.column_stack(self._fetch_rewards(self._envs)), strict=True)
            taken = [steps._replace(rewards=rewards) for steps, rewards in pairs]
        for steps in taken:
            self.counterfactuals.add(steps)
            self._replay = self._replay or ReplayBuffer(steps)
            self._replay.add(steps)
            self.reward_scale = max(self.reward_scale, np.abs(steps.rewards).max())

    def _rllib_batch(self, steps: ReplayBatch, mask: np.ndarray) -> dict[str, Any]:
        """Convert sequences, (batch, length, ...), to the columns that RLlib's DQN loss reads."""
        ones = np.ones(mask.shape, dtype=np.float32)
        batch: dict[str, Any]
        columns = {
            Columns.OBS: steps.observations,
            Columns.ACTIONS: steps.actions,
            Columns.REWARDS: (steps.rewards / (self.reward_scale or 1)).astype(np.float32),
            Columns.NEXT_OBS: steps.next_observations,
            Columns.TERMINATEDS: steps.terminated,
            "n_step": ones,
            "weights": ones,
        }
        if self.memory_size:
            batch = {name: torch.from_numpy(values) for name, values in columns.items()} | {
                Columns.LOSS_MASK: torch.from_numpy(mask),
                Columns.STATE_IN: _lstm(steps.memories[:, 0]),
                Columns.NEXT_STATE_IN: _lstm(steps.next_memories[:, 0]),
            }
        else:
            batch = {name: torch.from_numpy(values[:, 0]) for name, values in columns.items()}
        if self._options.regret_penalty:
            batch[Columns.REWARDS] -= self._options.regret_penalty * self._action_gaps(batch)
        return batch

    @torch.no_grad()
    def _action_gaps(self, batch: dict[str, Any]) -> torch.Tensor:
        """Return the best Q value less that of the action taken, by the target network."""
        values = self.module.forward_target(batch)[QF_PREDS]
        return values.amax(dim=-1) - values.gather(-1, batch[Columns.ACTIONS][..., None])[..., 0]


class _ModelessQNetwork(DefaultDQNTorchRLModule):
    """RLlib's Q network. No layer has a training mode, so setting one at each update is skipped."""

    def train(self, mode: bool = True) -> Self:
        return self


class _LeanLearner(DQNTorchLearner):
    """RLlib's DQN learner, made faster by torch's fused Adam and by less bookkeeping."""

    def take_step(self, columns: dict[str, Any], update_number: int) -> None:
        """Do what `update` does, without its metrics, which would add a quarter to the time."""
        batch: Any = {DEFAULT_MODULE_ID: columns}
        losses = self.compute_losses(fwd_out=self.module.forward_train(batch), batch=batch)
        self.apply_gradients(self.postprocess_gradients(self.compute_gradients(losses)))
        # The target updates are timed by this count, so it is given in updates and not in steps.
        self.after_gradient_based_update(timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: update_number})

    def configure_optimizers_for_module(self, module_id: Any, config: Any = None) -> None:
        parameters = self.get_parameters(self.module[module_id])
        optimizer = torch.optim.Adam(parameters, fused=True)
        self.register_optimizer(
            module_id=module_id, optimizer=optimizer, params=parameters, lr_or_lr_schedule=config.lr
        )


def _build_learner(env: TaskAwareEnv, options: DqnOptions, recurrent: bool) -> Any:
    """Build RLlib's learner by itself, without an algorithm or env runners around it."""
    silence_rllib()
    model = DefaultModelConfig(
        fcnet_hiddens=[options.width] * (1 if recurrent else 2),
        fcnet_activation="relu",
        head_fcnet_hiddens=[options.width] if recurrent else [],
        use_lstm=recurrent,
        lstm_cell_size=LSTM_SIZE,
        max_seq_len=SEQUENCE_LENGTH,
    )
    spaces = env.observation_space, env.action_space
    return (
        DQNConfig()
        .rl_module(rl_module_spec=RLModuleSpec(_ModelessQNetwork, *spaces), model_config=model)
        .learners(learner_class=_LeanLearner)
        .training(gamma=options.gamma, lr=options.learning_rate, grad_clip=None)
        .training(tau=options.tau, target_network_update_freq=UPDATES_PER_TARGET)
        .framework(torch_skip_nan_gradients=True)
        .reporting(log_gradients=False)
        .build_learner(spaces={DEFAULT_MODULE_ID: spaces})
    )


def _lstm(memories: np.ndarray) -> dict[str, torch.Tensor]:
    """Split memories, (batch, 2 * LSTM_SIZE), into the LSTM's hidden and cell states."""
    return dict(zip("hc", torch.from_numpy(memories)[:, None].chunk(2, dim=-1), strict=True))


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()

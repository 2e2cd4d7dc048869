"""RLlib's DQN, fed from NumPy rings.

The module, the loss, the learner and the target updates are RLlib's. Its env runners and episode
buffers are not used: they take most of its time, and cannot follow routes or weigh rare steps.
"""

import logging
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn import DQN, DQNConfig
from ray.rllib.algorithms.dqn.dqn_learner import QF_PREDS
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from ..algorithms.control.exploration import (
    NUM_ENVS,
    ActionSequence,
    Explorer,
    RewardFetcher,
    TaskAwareEnv,
)
from ..algorithms.control.options import DqnOptions
from ..algorithms.control.policies import QPolicy
from ..algorithms.control.replay import Counterfactuals, Replay, ReplayBatch, is_optimal

STEPS_PER_ITERATION = 512
MAX_REFILL = 65_536
UPDATES_PER_TARGET = 4
LSTM_SIZE = 64
SEQUENCE_LENGTH = 16

# RLlib warns of its own defaults and deprecations, none of which a user of wayfold can act on.
for _logger in ("ray.rllib", "ray._common.deprecation"):
    logging.getLogger(_logger).setLevel(logging.ERROR)


class FusedLearner(DQNTorchLearner):
    def configure_optimizers_for_module(self, module_id: Any, config: Any = None) -> None:
        parameters = self.get_parameters(self.module[module_id])
        self.register_optimizer(
            module_id=module_id,
            optimizer=torch.optim.Adam(parameters, fused=True),
            params=parameters,
            lr_or_lr_schedule=config.lr,
        )


class RingDQN(DQN):
    """Each `train()` explores for STEPS_PER_ITERATION steps, then updates from the replay."""

    def __init__(
        self,
        envs: Sequence[TaskAwareEnv],
        settings: DqnOptions,
        rng: np.random.Generator,
        *,
        recurrent: bool,
        settle: RewardFetcher | None = None,
        task_columns: int = 0,
        tour: Sequence[ActionSequence] = (),
    ) -> None:
        self._envs, self._settle = envs, settle
        self.counterfactuals = Counterfactuals(task_columns)
        self.memory_size = 2 * LSTM_SIZE if recurrent else 0
        self.explorer = Explorer(envs, self.memory_size, rng, tour)
        self.steps = self._updates = 0
        self._settings, self._rng, self._first_action = settings, rng, envs[0].action_space.start
        self._replay: Replay | None = None
        self.largest_reward = 0.0
        super().__init__(_config(envs[0], settings, recurrent))
        assert self.learner_group is not None
        assert self.learner_group._learner is not None
        self._learner = self.learner_group._learner
        module: Any = self._learner.module[DEFAULT_MODULE_ID]
        # RLlib would set the mode of every layer at every update, and no layer here has a mode.
        module.train = lambda _=True: module
        self.module = module

    def weights(self) -> dict[str, np.ndarray]:
        """Of the trained network and of the target."""
        return {name: it.numpy(force=True).copy() for name, it in self.module.state_dict().items()}

    def set_to(self, weights: dict[str, np.ndarray]) -> None:
        self.module.load_state_dict({name: torch.tensor(it) for name, it in weights.items()})

    def refill(self, steps: int, largest_reward: float) -> None:
        """Go on after `steps` of an earlier training, whose replay was not kept."""
        self.steps, self.largest_reward = steps, largest_reward
        for _ in range(min(steps, MAX_REFILL) // STEPS_PER_ITERATION):
            self._explore()

    def _explore(self) -> None:
        taken = [self.explorer.step(self.greedy) for _ in range(STEPS_PER_ITERATION // NUM_ENVS)]
        if self._settle:
            paid = zip(taken, np.column_stack(self._settle(self._envs)), strict=True)
            taken = [steps._replace(rewards=rewards) for steps, rewards in paid]
        for steps in taken:
            self.counterfactuals.add(steps)
            self._replay = self._replay or Replay(steps)
            self._replay.add(steps)
            self.largest_reward = max(self.largest_reward, np.abs(steps.rewards).max())

    def training_step(self) -> None:
        self._explore()
        self.steps += STEPS_PER_ITERATION
        assert self._replay is not None
        length = SEQUENCE_LENGTH if self.memory_size else 1
        updates = STEPS_PER_ITERATION // self._settings.steps_per_update
        shape = updates, self._settings.batch_size // length
        runs, masks = self._replay.sample(shape, length, self._rng)
        if self.counterfactuals.is_sound:
            imagined = self.counterfactuals.sample((updates, shape[1] // 2, 1), self._rng)
            for field, values in zip(runs, imagined, strict=True):
                field[:, : shape[1] // 2] = values
        for *fields, mask in zip(*runs, masks, strict=True):
            self._updates += 1
            self._learner.update(
                self._batch(ReplayBatch(*fields), mask),
                # The learner's clock for target updates.
                timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: self._updates},
                _no_metrics_reduce=True,
            )
        self._learner.metrics.reduce()

    @torch.no_grad()
    def greedy(self, inputs: np.ndarray, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The target network acts. As a running average, it lacks the trained one's jitter."""
        batch: dict[str, Any] = {Columns.OBS: torch.from_numpy(inputs)}
        if self.memory_size:
            batch = {Columns.OBS: batch[Columns.OBS][:, None], Columns.STATE_IN: _state(memories)}
        found = self.module.forward_target(batch)
        if self.memory_size:
            state = found[Columns.STATE_OUT]
            memories = torch.cat([state["h"], state["c"]], dim=-1)[:, 0].numpy()
        return found[QF_PREDS].argmax(dim=-1).flatten().numpy(), memories

    def is_optimal(self) -> bool:
        """Where the steps so far show the whole world, value iteration can tell."""
        if not (world := self.counterfactuals.world(int(self._envs[0].action_space.n))):
            return False
        return is_optimal(world, self.q_policy().act(world.observations), self._settings.gamma)

    def q_policy(self) -> QPolicy:
        """A copy of the feed-forward policy. The value head does not affect the best action."""
        (_, encoder), (_, advantages), _ = self.module.get_target_network_pairs()
        parts = [*encoder.modules(), *advantages.modules()]
        linear = [part for part in parts if isinstance(part, torch.nn.Linear)]
        layers = [
            (at.weight.numpy(force=True).copy(), at.bias.numpy(force=True).copy()) for at in linear
        ]
        return QPolicy(layers, int(self._first_action))

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        return []

    def _setup_logdir(self) -> None:
        """RLlib would leave an empty folder in ~/ray_results."""
        self._logdir = tempfile.gettempdir()  # type: ignore[assignment]

    def _batch(self, steps: ReplayBatch, mask: np.ndarray) -> MultiAgentBatch:
        ones = np.ones(mask.shape, dtype=np.float32)
        batch: dict[str, Any]
        columns = {
            Columns.OBS: steps.observations,
            Columns.ACTIONS: steps.actions,
            Columns.REWARDS: (steps.rewards / (self.largest_reward or 1)).astype(np.float32),
            Columns.NEXT_OBS: steps.next_observations,
            Columns.TERMINATEDS: steps.terminated,
            "n_step": ones,
            "weights": ones,
        }
        if self.memory_size:
            batch = {name: torch.from_numpy(values) for name, values in columns.items()} | {
                Columns.LOSS_MASK: torch.from_numpy(mask),
                Columns.STATE_IN: _state(steps.memories[:, 0]),
                Columns.NEXT_STATE_IN: _state(steps.next_memories[:, 0]),
            }
        else:
            batch = {name: torch.from_numpy(values[:, 0]) for name, values in columns.items()}
        if self._settings.regret_penalty:
            batch[Columns.REWARDS] -= self._settings.regret_penalty * self._regrets(batch)
        return MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(batch)}, env_steps=mask.size)

    @torch.no_grad()
    def _regrets(self, batch: dict[str, Any]) -> torch.Tensor:
        """How much less than the best action each taken one is worth, by the target network."""
        values = self.module.forward_target(batch)[QF_PREDS]
        return values.amax(dim=-1) - values.gather(-1, batch[Columns.ACTIONS][..., None])[..., 0]


def _state(memories: np.ndarray) -> dict[str, torch.Tensor]:
    return dict(zip("hc", torch.from_numpy(memories)[:, None].chunk(2, dim=-1), strict=True))


def _config(env: TaskAwareEnv, settings: DqnOptions, recurrent: bool) -> DQNConfig:
    model = DefaultModelConfig(
        fcnet_hiddens=[settings.width] * (1 if recurrent else 2),
        fcnet_activation="relu",
        head_fcnet_hiddens=[settings.width] if recurrent else [],
        use_lstm=recurrent,
        lstm_cell_size=LSTM_SIZE,
        max_seq_len=SEQUENCE_LENGTH,
    )
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    config = (
        DQNConfig()
        .environment(**spaces)
        .rl_module(rl_module_spec=RLModuleSpec(**spaces), model_config=model)
        .learners(learner_class=FusedLearner)
        .training(
            gamma=settings.gamma,
            lr=settings.learning_rate,
            tau=settings.tau,
            target_network_update_freq=UPDATES_PER_TARGET,
            grad_clip=None,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 1},
        )
        .debugging(log_level="ERROR")
        .framework(torch_skip_nan_gradients=True)
        .reporting(
            min_sample_timesteps_per_iteration=0, min_time_s_per_iteration=0, log_gradients=False
        )
    )
    config.log_sys_usage = False  # Starts no monitoring thread.
    config._is_online = False  # Builds no env runners.
    return config

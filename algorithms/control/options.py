"""The options for learning the policy: the `[dqn]`, `[ppo]`, `[sac]` and `[plan]` tables."""

from pydantic import Field

from ...core.options import Options


class NetworkOptions(Options):
    """The options that DQN, PPO and SAC share."""

    max_steps: int = Field(default=500_000, ge=1, le=100_000_000)
    """The budget of environment steps. `train` stops sooner once the return stops rising."""
    patience: int = Field(default=24_000, ge=1)
    """Steps without a gain before `train` stops. It waits longer if the last gain came late."""
    gamma: float = Field(default=0.98, ge=0, lt=1)
    """The discount. Returns are reported without it."""
    learning_rate: float = Field(default=2e-3, gt=0, le=1)
    """Adam's step size."""
    width: int = Field(default=128, ge=1, le=4_096)
    """Units in each of a network's two hidden layers."""
    batch_size: int = Field(default=256, ge=16, le=65_536)
    """Steps in each update."""
    evaluation_episodes: int = Field(default=48, ge=1, le=10_000)
    """Greedy episodes, on fixed seeds, that pick the best policy. Long ones make it fewer."""
    test_episodes: int | None = Field(default=None, ge=1, le=100_000)
    """Fresh episodes on which the return of that policy is reported. Long ones make it fewer.

    Unset, up to 200, until the standard error is under 1% of what training has gained.
    """


class ReplayOptions(NetworkOptions):
    """Those that DQN and SAC share."""

    steps_per_update: int = Field(default=16, ge=1, le=256)
    """New environment steps for each update."""
    tau: float = Field(default=0.15, gt=0, le=1)
    """How far the target network moves toward the trained one, every four updates."""
    counterfactuals: bool = True
    """Whether `train` replays steps under other tasks too, while that proves sound."""


class DqnOptions(ReplayOptions):
    """The options of `policy='dqn'`."""

    regret_penalty: float = Field(default=0.8, ge=0, lt=1)
    """The share of an action's shortfall from the best that is taken off its reward. 0 is none."""


class SacOptions(ReplayOptions):
    """The options of `policy='sac'`."""

    steps_per_update: int = Field(default=8, ge=1, le=256)
    """New environment steps for each update."""
    batch_size: int = Field(default=128, ge=16, le=65_536)
    """Steps in each update."""


class PpoOptions(NetworkOptions):
    """The options of `policy='ppo'`."""

    patience: int = Field(default=50_000, ge=1)
    """Steps without a gain before `train` stops. It waits longer if the last gain came late."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """Adam's step size."""
    epochs: int = Field(default=8, ge=1, le=100)
    """Passes over each iteration's steps."""
    entropy_bonus: float = Field(default=0.01, ge=0)
    """The weight of the policy's entropy in the loss."""


class PlanOptions(Options):
    """The options of `policy='plan'`, and of systematic exploration."""

    max_steps: int = Field(default=200_000, ge=1, le=5_000_000)
    """The budget of environment steps. Exploration stops sooner once nothing is left to try."""
    samples: int = Field(default=32, ge=1, le=10_000)
    """Tries of each action after each observation, if any outcome turns out to be random."""
    gamma: float = Field(default=0.99, ge=0, le=0.9999)
    """The discount. Returns are reported without it."""
    held_out_steps: int = Field(default=1_500, ge=1, le=1_000_000)
    """Steps of random play, the same for all experts, on which their agreement is reported."""
    test_episodes: int = Field(default=200, ge=1, le=100_000)
    """Fresh episodes on which the return is reported. Just one where nothing is random."""

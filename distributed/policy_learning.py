"""Training DQN on a view of an environment, and keeping its best evaluated policy."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..algorithms.control.evaluation import Evaluation, Learned, Plateau, evaluate
from ..algorithms.control.explorer import ENVS, Settle, View
from ..algorithms.control.routes import Route, new_seed
from ..algorithms.control.settings import DqnSettings
from ..algorithms.seeding import repeatable_torch
from .dqn import RingDQN

STEPS_PER_EVALUATION = 4_096
"""Or more where episodes are long, so that evaluating does not take most of the time."""


@dataclass(frozen=True)
class PolicyLearning:
    make_view: Callable[[], View]
    settings: DqnSettings
    seed: int
    recurrent: bool = False
    budget: int | None = None
    """Train for just this many steps. Unset, until the return stops rising."""
    make_scored_view: Callable[[], View] | None = None
    """A view for evaluating alone, if its task switches are counted in another way."""
    settle: Settle | None = None
    task_columns: int = 0
    """How many of a view's last columns are a code for its task. 0 forgoes counterfactuals."""
    tour: Sequence[Route] = ()
    """Walks to take first."""

    def run(self, on_evaluation: Callable[[int, float], None] = lambda *_: None) -> Learned:
        with repeatable_torch(self.seed), ExitStack() as stack:
            exploring, scored = (
                [stack.enter_context(closing(make())) for _ in range(ENVS)]
                for make in (self.make_view, self.make_scored_view or self.make_view)
            )
            rng = np.random.default_rng(self.seed)
            test_seeds = [new_seed(rng) for _ in range(self.settings.test_episodes)]
            seeds = [new_seed(rng) for _ in range(self.settings.evaluation_episodes)]
            dqn = RingDQN(
                exploring,
                self.settings,
                rng,
                recurrent=self.recurrent,
                settle=self.settle,
                task_columns=self.task_columns,
                tour=self.tour,
            )
            stack.callback(dqn.stop)

            def at_random(rows: np.ndarray, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                return rng.integers(scored[0].action_space.n, size=len(rows)), memories

            play = partial(evaluate, scored, settle=self.settle)
            score = partial(play, dqn.greedy, dqn.memory_size, seeds)
            untrained = score()
            # An untrained network can be right by luck, and then nothing would ever beat it.
            floor = min(untrained.mean, play(at_random, 0, seeds).mean)
            plateau = Plateau(floor, self.settings.patience)
            curve = self._train(dqn, untrained, score, plateau, on_evaluation)
            policy = None if self.recurrent else dqn.q_policy()
            greedy = policy.greedy if policy else dqn.greedy
            test = play(greedy, dqn.memory_size, test_seeds)
            return Learned(
                policy, test, dqn.steps, curve, plateau.has_risen, dqn.counterfactuals.is_sound
            )

    def _train(
        self,
        dqn: RingDQN,
        found: Evaluation,
        score: Callable[[], Evaluation],
        plateau: Plateau,
        on_evaluation: Callable[[int, float], None],
    ) -> list[tuple[int, float]]:
        """Leaves the best evaluated weights in place."""
        limit = self.budget or self.settings.max_steps
        curve: list[tuple[int, float]] = []
        while True:
            curve.append((dqn.steps, found.mean))
            on_evaluation(*curve[-1])
            # A tie goes to the later policy, which has learned more about other episodes.
            if found.mean >= max(mean for _, mean in curve):
                best = deepcopy(dqn.module.state_dict())
            routes = dqn.explorer.routes
            is_flat = plateau.reached(
                dqn.steps, found.mean, tasks=len(routes), places=routes.place_count
            )
            if dqn.steps >= limit or (is_flat and not self.budget):
                dqn.module.load_state_dict(best)
                return curve
            until = min(limit, dqn.steps + max(STEPS_PER_EVALUATION, found.steps // 2))
            while dqn.steps < until:
                dqn.train()
            found = score()

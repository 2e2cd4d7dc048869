"""Training DQN on a view of an environment, and keeping its best evaluated policy."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from ..algorithms.control.evaluation import Plateau, evaluate
from ..algorithms.control.explorer import ENVS, View
from ..algorithms.control.q_policy import QPolicy
from ..algorithms.control.routes import new_seed
from ..algorithms.control.settings import DqnSettings
from ..algorithms.seeding import repeatable_torch
from ..progress import report_progress
from .dqn import RingDQN

STEPS_PER_EVALUATION = 4_096

"""The ways of learning a policy on an encoder, by their name in `policy=`.

To add one, subclass `PolicyLearner` in a new file, register it below, and add its name to
`PolicyName` in `rewards/options.py`. A test checks that the two lists agree.
"""

from .dqn import DqnLearner
from .learner import NoPolicyLearner, PolicyLearner
from .plan import PlanLearner

POLICY_LEARNERS: dict[str, type[PolicyLearner]] = {
    "dqn": DqnLearner,
    "plan": PlanLearner,
    "none": NoPolicyLearner,
}

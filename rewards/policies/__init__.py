"""The ways of learning a policy on an encoder, by their name in `policy=`.

To add one, subclass `PolicyLearner` in a new file, register it below, and add its name to
`PolicyName` in `rewards/options.py`. A test checks that the two lists agree.
"""

from .learner import NoPolicyLearner, PolicyLearner
from .network import NetworkLearner
from .plan import PlanLearner

POLICY_LEARNERS: dict[str, type[PolicyLearner]] = {
    **dict.fromkeys(("dqn", "ppo", "sac"), NetworkLearner),
    "plan": PlanLearner,
    "none": NoPolicyLearner,
}

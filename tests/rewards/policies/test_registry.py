from typing import get_args

from wayfold.rewards.options import PolicyName
from wayfold.rewards.policies import POLICY_LEARNERS


def test_the_option_offers_just_the_registered_learners():
    assert set(get_args(PolicyName)) == set(POLICY_LEARNERS)

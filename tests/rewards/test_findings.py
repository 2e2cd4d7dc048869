import pytest

from wayfold.rewards.encoding import (
    PARTLY_EXPLAINED_REWARD,
    UNEXPLAINED_REWARD,
    TrainedEncoder,
    warn_of_findings,
)


@pytest.mark.parametrize(
    ("findings", "warnings"),
    [
        ({"memory"}, []),
        ({"no memory"}, []),
        ({"unexplained"}, [UNEXPLAINED_REWARD]),
        ({"partial memory"}, [PARTLY_EXPLAINED_REWARD]),
        ({"partial memory", "memory"}, []),
    ],
)
def test_unexplained_rewards_are_a_warning_unless_an_expert_knows_better(findings, warnings):
    trained = TrainedEncoder(None, [], [], None, ["earlier"])
    assert warn_of_findings(trained, findings).warnings == ["earlier", *warnings]

import json
import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
from gymnasium import spaces
from safetensors.numpy import load, save

from wayfold import Episode, WayfoldError
from wayfold.algorithms.batches import SimilarityBatch
from wayfold.algorithms.encoder.encoder import Encoder
from wayfold.algorithms.encoder.gated_cell import GatedCellMemory
from wayfold.algorithms.encoder.inputs import EncoderInputs
from wayfold.algorithms.encoder.register_training import memoryless_encoder
from wayfold.algorithms.encoder.soft_bins import SoftBinCodec
from wayfold.algorithms.episodes import Rollout
from wayfold.experts.client import (
    ComputeRewards,
    FollowEncoder,
    HasReward,
    JudgeRollouts,
    Request,
    SampleBatch,
)
from wayfold.experts.reward import RewardQuery
from wayfold.serving.messages import MessageFormat, OpenSession
from wayfold.storage.agents import encoder_to_tensors

SPACES = spaces.Discrete(4, start=1), spaces.Discrete(2)
FORMAT = MessageFormat(SPACES)
BATCH = SimilarityBatch(
    np.float32([[0], [1], [3], [2]]),
    np.float32([[0], [1], [0], [0]]),
    np.int32([1, -1, 0, 1]),
    np.int64([3, 1]),
)
REWARDS = ComputeRewards([RewardQuery([1, 2, 4], [0, 1], 1)])


def random_encoder(space=SPACES[0], tasks=3):
    rng = np.random.default_rng(0)
    codec = SoftBinCodec.fit(space, np.zeros((1, 1), np.float32))
    shapes = {"features": (4, codec.size), "hidden": (4, 6), "proposal": (2, 2), "gate": (1, 2)}
    weights = {f"{name}.weight": rng.normal(size=shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": rng.normal(size=shape[0]) for name, shape in shapes.items()}
    return Encoder(EncoderInputs(codec), [GatedCellMemory(weights, rng.normal(size=(tasks, 2)))])


def rollouts(observations=(1, 2, 4), actions=(0, 1), seed=7):
    episode = Episode([*observations], [*actions], [{"task": "SECRET"}] * len(observations))
    return JudgeRollouts([Rollout(seed, episode, [0.123] * len(actions))], append=True)


def through(request, message_format=FORMAT):
    return message_format.read_request(message_format.write_request(request))


def test_requests_and_replies_arrive_as_they_were_sent():
    for request in SampleBatch(5, explore=True), REWARDS, OpenSession([2**63, 0], 9, ["a", "b"]):
        assert through(request) == request
    assert type(through(HasReward())) is HasReward
    batch = FORMAT.read_reply(
        SampleBatch(1, False), FORMAT.write_reply(SampleBatch(1, False), BATCH)
    )
    np.testing.assert_equal(vars(batch), vars(BATCH))
    sent = random_encoder()
    arrived = through(FollowEncoder(sent)).encoder
    np.testing.assert_array_equal(arrived.embed([1, 4, 2]), sent.embed([1, 4, 2]))


def test_an_encoder_of_registers_arrives_too():
    sent = memoryless_encoder(BATCH, SPACES, ["alice"])
    np.testing.assert_equal(
        *(encoder_to_tensors(e) for e in (through(FollowEncoder(sent)).encoder, sent))
    )


def test_a_rollout_goes_without_its_infos_and_rewards():
    (arrived,) = through(rollouts()).rollouts
    assert arrived == Rollout(7, Episode([1, 2, 4], [0, 1], [{}, {}, {}]))


def test_a_new_request_needs_no_new_code():
    @dataclass(frozen=True)
    class Invented(Request[dict[str, float]]):
        sizes: tuple[int, ...]
        name: str | None

    request = Invented((1, 2), None)
    assert through(request) == request
    assert FORMAT.read_reply(request, FORMAT.write_reply(request, {"a": 0.5})) == {"a": 0.5}


@pytest.mark.parametrize(
    ("space", "values"),
    [
        (spaces.MultiDiscrete([3, 3], start=[-1, 5]), [(-1, 5), (1, 7)]),
        (spaces.MultiDiscrete([3, 3]), [np.int64([0, 2]), np.int64([1, 1])]),
        (spaces.Discrete(3), [np.int64(2), np.int64(0)]),
        (spaces.Box(0, 1, (1, 2), float), [np.array([[0.1, 1 / 3]]), np.array([[0.7, 0.0]])]),
        (spaces.Box(0, 1, (2,)), [np.float32([0.1, 0.2]), np.float32([1, 0])]),
        (
            spaces.Dict(
                b=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1)]), a=spaces.Discrete(2)
            ),
            [{"b": (True, [0.1]), "a": 1}, {"b": (False, [0.3]), "a": 0}],
        ),
    ],
)
def test_observations_arrive_exactly_and_in_the_environments_own_types(space, values):
    message_format = MessageFormat((space, SPACES[1]), example=values[0])
    (query,) = through(ComputeRewards([RewardQuery(values, [1], 0)]), message_format).queries
    assert pickle.dumps(query.observations[1]) == pickle.dumps(values[1])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (SampleBatch(10**7, True), "steps outside 0 to 1,000,000"),
        (SampleBatch(-1, True), "steps outside"),
        (SampleBatch("9", True), "wrong type"),
        (SampleBatch(9, 1), "wrong type"),
        (OpenSession([-1], 9, ["a", "b"]), "bad seed"),
        (rollouts(seed=-1), "bad seed"),
        (rollouts(observations=(1, 2, 5)), r"observation \[5.0\] is not in"),
        (rollouts(observations=(1, 2, 2.5)), "is not in"),
        (rollouts(observations=(1, 2, np.nan)), "NaN"),
        (rollouts(actions=(0, 2)), r"action \[2.0\] is not in"),
        (rollouts(actions=(0,)), "broken episode"),
        (rollouts([1] * 20_002, [0] * 20_001), "too long an episode"),
        (ComputeRewards([RewardQuery([1, 2], [0], -1)]), "broken episode"),
        (FollowEncoder(random_encoder(spaces.Discrete(9))), "another space"),
        (FollowEncoder(random_encoder(tasks=20_000)), "side of over 16,384"),
    ],
)
def test_a_request_outside_the_spaces_or_the_limits_is_refused(request_, cause):
    with pytest.raises(WayfoldError, match=cause):
        through(request_)


@pytest.mark.parametrize(
    "change",
    [
        {"observations": BATCH.observations + 1},
        {"observations": BATCH.observations[:, [0, 0]]},
        {"actions": BATCH.actions * np.nan},
        {"groups": BATCH.groups * 10**6},
        {"groups": BATCH.groups - 1},
        {"groups": BATCH.groups.astype(float)},
        {"lengths": np.int64([5, -1])},
        {"lengths": np.int64([3])},
    ],
)
def test_a_broken_batch_is_refused(change):
    request = SampleBatch(1, False)
    with pytest.raises(WayfoldError):
        FORMAT.read_reply(request, FORMAT.write_reply(request, replace(BATCH, **change)))


@pytest.mark.parametrize("rewards", [[], [np.zeros(2)], [np.array([np.inf])]])
def test_other_rewards_than_were_asked_for_are_refused(rewards):
    with pytest.raises(WayfoldError, match="other rewards"):
        FORMAT.read_reply(REWARDS, FORMAT.write_reply(REWARDS, rewards))


def test_a_pickle_is_not_opened(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    with pytest.raises(WayfoldError, match="malformed"):
        FORMAT.read_request(pickle.dumps(Payload()))
    assert not (tmp_path / "opened").exists()


ODD_VALUES = None, True, -1, 10**30, 0.5, float("nan"), "", "0", "json", [], [[]], {}, {"a": 1}
ODD_ARRAYS = np.zeros(0), np.zeros((0, 1), "f4"), np.ones((3, 1), bool), np.full((2, 2, 2), np.inf)


def mutated(content, rng):
    """Damage the bytes, or else swap one part of the JSON or one array and keep the rest valid."""
    position, arrays = rng.integers(len(content)), load(content)
    match rng.integers(5):
        case 0:
            return content[:position]
        case 1:
            return content[:position] + rng.bytes(rng.integers(1, 3)) + content[position + 1 :]
        case 2:
            arrays[rng.choice(sorted(arrays))] = ODD_ARRAYS[rng.integers(len(ODD_ARRAYS))]
            return save(arrays)
    root = [json.loads(arrays["json"].tobytes())]
    parent, key = root, 0
    while isinstance(node := parent[key], list | dict) and node and rng.random() < 0.85:
        keys = [*node] if isinstance(node, dict) else range(len(node))
        parent, key = node, keys[rng.integers(len(keys))]
    parent[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    return save({**arrays, "json": np.frombuffer(json.dumps(root[0]).encode(), np.uint8)})


def test_fuzzed_messages_are_refused_or_valid():
    rng, sample, outcomes = np.random.default_rng(0), SampleBatch(5, True), []
    requests = sample, REWARDS, rollouts(), FollowEncoder(random_encoder())
    cases = [(None, FORMAT.write_request(request)) for request in requests]
    cases += [(sample, FORMAT.write_reply(sample, BATCH))]
    cases += [(REWARDS, FORMAT.write_reply(REWARDS, [np.ones(1)]))]
    for asked, content in cases * 500:
        message = mutated(content, rng)
        try:
            value = FORMAT.read_reply(asked, message) if asked else FORMAT.read_request(message)
        except WayfoldError:
            outcomes.append("refused")
            continue
        outcomes.append(type(value).__name__)
        match value:  # Gymnasium, and not the reader, says what is valid.
            case SimilarityBatch():
                assert all(int(row[0]) + 1 in SPACES[0] for row in value.observations)
                assert len(value.times) == len(value.actions) == len(value.observations)
            case JudgeRollouts(rollouts=arrived):
                assert all(o in SPACES[0] for each in arrived for o in each.episode.observations)
                assert all(a in SPACES[1] for each in arrived for a in each.episode.actions)
            case ComputeRewards(queries=queries):
                assert all(o in SPACES[0] for query in queries for o in query.observations)
            case FollowEncoder(encoder=encoder):
                assert encoder.batch_tasks(BATCH).shape == (4,)
    assert outcomes.count("refused") > 2_000
    assert {"SimilarityBatch", "JudgeRollouts", "FollowEncoder"} <= {*outcomes}

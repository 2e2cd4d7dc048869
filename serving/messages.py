"""Requests and replies as bytes, and the checks on those that come from the other side.

A message is in the safetensors format: arrays of numbers, one of which holds JSON for the rest. The
reader follows the annotations of the type that it expects, so a message never names a class, and a
new field of a request or a batch needs no change here. Nothing is pickled.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, reduce
from operator import getitem
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np
from gymnasium import Space, spaces
from pydantic import TypeAdapter
from safetensors.numpy import load, save

from ..algorithms.batches import MAX_TASKS, UNJUDGED, SimilarityBatch, renumber_groups
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.inputs import Spaces, layout_for
from ..algorithms.episodes import MAX_EPISODE_STEPS, Episode, Rollout
from ..core.errors import WayfoldError
from ..experts.client import ComputeRewards, Request, SampleBatch
from ..experts.reward import RewardQuery
from ..storage.agents import encoder_from_tensors, encoder_to_tensors
from ..storage.batches import MAX_NUMBERS, check_in_space

MAX_REQUEST_BYTES, MAX_REPLY_BYTES, MAX_JSON_BYTES = 2**27, 2**30, 2**24
MAX_REQUEST_STEPS = 1_000_000
MAX_ENCODER_SIDE = 16_384
"""The limit on an encoder's embedding, and on each side of its arrays."""

VERSION_HEADER = "Wayfold-Version"
BEAT = ""
"""The text frame by which a busy server gives a sign of life. Any other is a `Refusal`."""

_JSON = "json"
_VALUE_FIELDS = "observations", "actions"
"""A list under one of these names holds values of the environment's spaces, in this order."""


@dataclass(frozen=True)
class OpenSession(Request[str]):
    """The first request of a connection. The reply is a fingerprint of the owner's code."""

    seed: list[int]
    max_episode_steps: int
    spaces: list[str]
    """The learner's observation space and action space, as `describe_space` gives them."""


def describe_space(space: Space[Any]) -> str:
    """Return its `repr`, without the address of any function that it holds, as a mission does."""
    return re.sub(r" at 0x\w+", "", repr(space))


class Refusal(Exception):
    """The server's reason for ending a session. Its text is all that the learner is told."""

    MISTAKE, FAILURE, WITHDRAWN = "mistake", "failure", "withdrawn"
    """The request was wrong, the owner's code failed, or the owner allows no more."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind, self.reason = kind, reason


class MessageFormat:
    """Writes and reads the messages about one environment.

    Observations that are read take the types of `example`, since an environment may hand out a
    tuple where its space says array, and its owner's code expects what it hands out.
    """

    def __init__(self, env_spaces: Spaces, example: Any = None) -> None:
        self.spaces, self.examples = env_spaces, (example, None)
        self.layouts = layout_for(env_spaces[0]), layout_for(env_spaces[1])

    def write_request(self, request: Request[Any]) -> bytes:
        writer = _MessageWriter(self)
        return writer.finish({type(request).__name__: writer.tree(request, type(request))})

    def write_reply(self, request: Request[Any], reply: Any) -> bytes:
        writer = _MessageWriter(self)
        return writer.finish(writer.tree(reply, _reply_type(request)))

    def read_request(self, content: bytes) -> Request[Any]:
        """Return the checked request, or raise WayfoldError."""
        return self._read(content, Request)

    def read_reply(self, request: Request[Any], content: bytes) -> Any:
        """Return the checked reply to `request`, or raise WayfoldError."""
        reply = self._read(content, _reply_type(request))
        if isinstance(request, ComputeRewards):
            shapes = [(len(query.actions) - query.first,) for query in request.queries]
            are_numbers = all(each.dtype == float and np.isfinite(each).all() for each in reply)
            _require(are_numbers and shapes == [each.shape for each in reply], "other rewards")
        return reply

    def _read(self, content: bytes, kind: Any) -> Any:
        try:
            arrays = load(content)
            _require(arrays[_JSON].nbytes <= MAX_JSON_BYTES, f"over {MAX_JSON_BYTES:,} B of JSON")
            tree = json.loads(arrays.pop(_JSON).tobytes())
            with np.errstate(all="ignore"):
                return _MessageReader(self, arrays).value(tree, kind)
        except WayfoldError:
            raise
        except Exception:  # The bytes may be anything, and so may the exception.
            raise _malformed("parts that are missing, damaged or of the wrong type") from None


class _MessageWriter:
    """Turns one message into JSON, and sets its arrays aside."""

    def __init__(self, message_format: MessageFormat) -> None:
        self._layouts, self._arrays = message_format.layouts, dict[str, np.ndarray]()

    def finish(self, tree: Any) -> bytes:
        text = json.dumps(tree, default=lambda number: number.item())
        return save({**self._arrays, _JSON: np.frombuffer(text.encode(), np.uint8)})

    def tree(self, value: Any, kind: Any) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if value is None:
            return None
        if kind is np.ndarray:
            self._arrays[name := str(len(self._arrays))] = np.ascontiguousarray(value)
            return name
        if kind is Encoder:
            description, arrays = encoder_to_tensors(value)
            return [description, self.tree(arrays, dict[str, np.ndarray])]
        if kind is Rollout:  # The server plays it again, and so has infos and rewards of its own.
            values = value.episode.observations, value.episode.actions
            return [value.seed, *map(self._values, values, _VALUE_FIELDS)]
        if origin in (Union, UnionType):
            return self.tree(value, _without_none(kind))
        if origin in (dict, Mapping):
            return {key: self.tree(item, arguments[1]) for key, item in value.items()}
        if origin in (list, tuple, Sequence):
            return [*map(self.tree, value, _item_types(kind, len(value)))]
        if (hints := _field_types(kind)) is None:
            return value
        return {
            name: self._values(getattr(value, name), name)
            if _holds_values(name, hint)
            else self.tree(getattr(value, name), hint)
            for name, hint in hints.items()
        }

    def _values(self, values: Sequence[Any], field: str) -> str:
        """Unlike a layout's own rows, these keep the environment's numbers exactly."""
        columns = []
        for part in self._layouts[_VALUE_FIELDS.index(field)].parts:
            numbers = np.array([reduce(getitem, part.path, value) for value in values], float)
            columns.append(numbers.reshape(len(values), len(part.sizes)))
        rows = np.hstack(columns)
        with np.errstate(over="ignore"):
            short = rows.astype(np.float32)
        return self.tree(short if (short == rows).all() else rows, np.ndarray)


class _MessageReader:
    """The inverse of `_MessageWriter`, which trusts nothing that it is given."""

    def __init__(self, message_format: MessageFormat, arrays: dict[str, np.ndarray]) -> None:
        self._format, self._arrays, self._rows = message_format, arrays, 0

    def value(self, tree: Any, kind: Any) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if kind is np.ndarray:
            return self._arrays.pop(tree)  # Used twice, an array could pass the limits on size.
        if kind is Request:
            ((name, parts),) = tree.items()
            return self.value(parts, {sub.__name__: sub for sub in Request.__subclasses__()}[name])
        if kind is Encoder:
            return self._encoder(*tree)
        if kind is Rollout:
            return self._rollout(*tree)
        if origin in (Union, UnionType):
            return None if tree is None else self.value(tree, _without_none(kind))
        if origin in (dict, Mapping):
            return {key: self.value(item, arguments[1]) for key, item in tree.items()}
        if origin in (list, tuple, Sequence):
            _require(type(tree) is list, "no list where one is due")
            pairs = zip(tree, _item_types(kind, len(tree)), strict=True)
            return (tuple if origin is tuple else list)(self.value(*pair) for pair in pairs)
        if (hints := _field_types(kind)) is None:
            return _adapter(kind).validate_python(tree, strict=True)
        _require(tree.keys() == hints.keys(), f"other fields than those of {kind.__name__}")
        parts = {
            name: self._values(tree[name], name)
            if _holds_values(name, hint)
            else self.value(tree[name], hint)
            for name, hint in hints.items()
        }
        return self._checked(kind(**parts))

    def _checked(self, record: Any) -> Any:
        match record:
            case SimilarityBatch():
                return self._batch(record)
            case SampleBatch(steps=steps):
                columns = sum(layout.width for layout in self._format.layouts)
                limit = min(MAX_REQUEST_STEPS, MAX_NUMBERS // columns)
                _require(0 <= steps <= limit, f"a number of steps outside 0 to {limit:,}")
            case RewardQuery(observations=observations, actions=actions, first=first):
                _require(0 <= first <= len(actions) == len(observations) - 1, "a broken episode")
            case OpenSession(seed=seed, max_episode_steps=limit, spaces=described):
                _require(len(seed) <= 8 and all(0 <= part < 2**64 for part in seed), "a bad seed")
                _require(limit > 0 and len(described) == 2, "no environment")
        return record

    def _batch(self, batch: SimilarityBatch) -> SimilarityBatch:
        groups, lengths = batch.groups, batch.lengths
        _require(groups.dtype == np.int32 and lengths.dtype == np.int64, "no whole numbers")
        are_lengths = lengths.ndim == 1 and 0 < lengths.min() <= lengths.max()
        _require(are_lengths and lengths.max() <= MAX_EPISODE_STEPS + 1, "a broken episode")
        _require(groups.shape == (lengths.sum(),), "no group for each step")
        _require(UNJUDGED <= groups.min() <= groups.max() < MAX_TASKS, "too many groups")
        for index, rows in enumerate([batch.observations, batch.actions]):
            layout = self._format.layouts[index]
            is_table = rows.dtype == layout.dtype and rows.shape == (len(groups), layout.width)
            _require(is_table, "no row for each step")
            if index:
                _require(not rows[batch.starts].any(), "an action before a reset")
                rows = rows[batch.times > 0]
            self._check_rows(layout.numbers(rows) + layout.starts, index)
        return replace(batch, groups=renumber_groups(groups))

    def _rollout(self, seed: Any, *names: str) -> Rollout:
        observations, actions = map(self._values, names, _VALUE_FIELDS)
        _require(len(actions) == len(observations) - 1, "a broken episode")
        _require(type(seed) is int and 0 <= seed < 2**64, "a bad seed")
        return Rollout(seed, Episode(observations, actions, [{} for _ in observations]))

    def _values(self, name: str, field: str) -> list[Any]:
        index, rows = _VALUE_FIELDS.index(field), self._arrays.pop(name)
        _require(self._format.layouts[index].is_numeric, "episodes with images or text")
        width = len(self._format.layouts[index].sizes)
        _require(rows.dtype in (np.float32, float) and rows.shape[1:] == (width,), "other spaces")
        _require(len(rows) <= MAX_EPISODE_STEPS + 1, "too long an episode")
        self._rows += len(rows)
        _require(self._rows <= 2 * MAX_REQUEST_STEPS, f"over {MAX_REQUEST_STEPS:,} steps")
        self._check_rows(rows := rows.astype(float), index)
        space, example = self._format.spaces[index], self._format.examples[index]
        return _unflatten(space, example, iter(rows.T), len(rows))

    def _check_rows(self, rows: np.ndarray, index: int) -> None:
        _require((np.abs(rows) < 1e38).all(), "NaN or infinity")
        check_in_space(rows, ("observation", "action")[index], self._format.spaces[index])

    def _encoder(self, description: Any, names: Any) -> Encoder:
        """An encoder is weights for wayfold's own kinds of memory, which must run on a batch."""
        arrays = self.value(names, dict[str, np.ndarray])
        too_large = f"an encoder with a side of over {MAX_ENCODER_SIDE:,}"
        _require(all(max(a.shape) <= MAX_ENCODER_SIDE for a in arrays.values()), too_large)
        encoder = encoder_from_tensors(description, arrays)
        encoder.check_spaces(*self._format.spaces)
        _require(max(encoder.dimension, encoder.inputs.size) <= MAX_ENCODER_SIDE, too_large)
        rows: list[Any] = [
            np.zeros((2, layout.width), layout.dtype) for layout in self._format.layouts
        ]
        inputs = encoder.inputs.rows(rows[0], rows[1], np.array([False, True]))
        tasks = encoder.classify(encoder.embed_rows(inputs, np.array([2])))
        _require(tasks.shape == (2,), "an encoder that gives no tasks")
        return encoder


def _unflatten(space: Space[Any], example: Any, columns: Iterator[Any], count: int) -> list[Any]:
    """Take `count` values of the space off the columns, in the types of `example` if it is set."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = [*space.keys()] if isinstance(space, spaces.Dict) else range(len(space))
        parts = [
            _unflatten(space[key], None if example is None else example[key], columns, count)  # type: ignore[index]
            for key in keys
        ]
        if isinstance(space, spaces.Dict):
            return [dict(zip(keys, value, strict=True)) for value in zip(*parts, strict=True)]
        return [*map(list if isinstance(example, list) else tuple, zip(*parts, strict=True))]
    if example is None:
        example = (
            0 if isinstance(space, spaces.Discrete) else np.zeros(space.shape or (), space.dtype)
        )
    given = np.asarray(example)
    numbers = np.column_stack([next(columns) for _ in range(given.size)])
    # A reset may give whole numbers where later steps give fractions.
    would_truncate = np.issubdtype(space.dtype, np.floating) and given.dtype.kind != "f"
    values = numbers.reshape(count, *given.shape).astype(float if would_truncate else given.dtype)
    if isinstance(example, np.ndarray | np.generic):
        return [*values]
    return [*map(tuple, values.tolist())] if isinstance(example, tuple) else values.tolist()


@cache
def _field_types(kind: Any) -> dict[str, Any] | None:
    """The annotations of a request, a dataclass or a named tuple, and None for any other type."""
    if is_dataclass(kind):
        return {field.name: get_type_hints(kind)[field.name] for field in fields(kind)}
    is_request = isinstance(kind, type) and issubclass(kind, Request)
    return get_type_hints(kind) if is_request or hasattr(kind, "_fields") else None


def _reply_type(request: Request[Any]) -> Any:
    return get_args(vars(type(request))["__orig_bases__"][0])[0]


def _item_types(kind: Any, count: int) -> Sequence[Any]:
    arguments = get_args(kind)
    return (
        arguments if get_origin(kind) is tuple and ... not in arguments else arguments[:1] * count
    )


def _without_none(kind: Any) -> Any:
    (other,) = set(get_args(kind)) - {NoneType}
    return other


def _holds_values(name: str, kind: Any) -> bool:
    return name in _VALUE_FIELDS and kind == list[Any]


_adapter = cache(TypeAdapter)


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise _malformed(fault)


def _malformed(fault: str) -> WayfoldError:
    return WayfoldError(
        f"A message is malformed: it has {fault}. Check the limits in docs/serving.md, and that "
        "both sides run wayfold unchanged."
    )

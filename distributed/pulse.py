"""How the learner tells an expert that hangs from one with much to do.

The expert's process changes a value in Ray's key-value store whenever the user's code returns.
"""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any
from uuid import uuid4

from ray.experimental import internal_kv

_NAMESPACE = b"wayfold"


class Pulse:
    def __init__(self, deadline: float) -> None:
        self._key, self._pause, self._next = uuid4().bytes, min(deadline / 10, 1.0), 0.0

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._next:
            self._next = now + self._pause
            internal_kv._internal_kv_put(self._key, uuid4().bytes, namespace=_NAMESPACE)

    def after(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def beating(*arguments: Any, **options: Any) -> Any:
            answer = function(*arguments, **options)
            self.beat()
            return answer

        return beating

    def read(self) -> bytes | None:
        return internal_kv._internal_kv_get(self._key, namespace=_NAMESPACE)

    def forget(self) -> None:
        internal_kv._internal_kv_del(self._key, namespace=_NAMESPACE)

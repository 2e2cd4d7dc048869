"""The time of a stream, which is read from its fixes and not from this machine's clock.

So a replay gives the same result at any speed. One device with a wrong clock must not move the
stream's time, or every other track would seem to have fallen silent. A fix from far ahead therefore
waits until the next few agree with it, and is dropped if they do not.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from math import inf

from .messages import Fix

MAX_AHEAD = 20  # consecutive fixes from far ahead that move the time forward for certain
MAX_BEHIND = 1000  # consecutive fixes from far behind that set it back for certain


class StreamClock:
    """Follows the newest time of the fixes. Those within `tolerance` seconds agree with it."""

    def __init__(self, tolerance: float, dropped: Counter[str]) -> None:
        self.newest, self.quiet = -inf, 0.0
        """The newest time, and the real seconds for which nothing has arrived since."""
        self._tolerance, self._dropped = tolerance, dropped
        self._ahead: deque[tuple[int, Fix]] = deque()  # each with its position in the stream
        self._position = 0
        self._agreeing = 0  # fixes that have agreed with the time since it last jumped
        self._run_ahead = self._run_behind = 0  # consecutive fixes from far ahead, or far behind

    @property
    def now(self) -> float:
        return self.newest + self.quiet

    def admit(self, fixes: Iterable[Fix], n_tracks: int) -> Iterator[Fix]:
        """Yield the fixes that can be used, each after moving the time on to it."""
        tolerance, n_to_confirm = self._tolerance, min(3 + 2 * n_tracks, MAX_AHEAD)
        for fix in fixes:
            time = fix.time
            self._position += 1
            if time > self.newest + self.quiet + tolerance and self._agreeing:
                self._ahead.append((self._position, fix))
                self._run_ahead += 1
                if self._run_ahead >= n_to_confirm:
                    yield from self.accept_ahead()
                continue
            self._run_ahead = 0
            if time >= self.newest - tolerance:
                self._agreeing, self._run_behind, self.quiet = self._agreeing + 1, 0, 0.0
                if time > self.newest:
                    self.newest = time
            else:
                self._run_behind += 1
                if self._run_behind > min(self._agreeing + 1, MAX_BEHIND):
                    self._jump_to(time)
            yield fix
            while self._ahead and self._ahead[0][0] + MAX_AHEAD < self._position:
                yield from self._if_reached(self._ahead.popleft()[1])

    def accept_ahead(self) -> Iterator[Fix]:
        """Move on to the latest fixes if they are from far ahead, and yield all that waited."""
        ahead = [fix for _, fix in self._ahead]
        n_unconfirmed = len(ahead) - self._run_ahead
        self._ahead.clear()
        self._run_ahead = 0
        for fix in ahead[n_unconfirmed:]:
            if abs(fix.time - self.newest) > self._tolerance:
                self._jump_to(fix.time)
            self.newest, self._agreeing = max(self.newest, fix.time), self._agreeing + 1
            yield fix
        for fix in ahead[:n_unconfirmed]:
            yield from self._if_reached(fix)

    def _if_reached(self, fix: Fix) -> Iterator[Fix]:
        if fix.time <= self.now + self._tolerance:
            yield fix
        else:
            self._dropped["clock_ahead"] += 1

    def _jump_to(self, time: float) -> None:
        self.newest, self.quiet, self._agreeing, self._run_behind = time, 0.0, 1, 0

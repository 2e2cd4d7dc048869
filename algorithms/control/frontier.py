"""What is left to try, and the shortest way there.

Moves are first taken to work alike under every task, so each is tried once, and each place is
entered once under each task. Where the walks contradict that, each move is tried under each task.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from ..pooling.folding import START
from .atlas import RESET, Atlas, Machine

MAX_SEARCHED = 50_000
Node = tuple[tuple[int, ...], int]
"""Each machine's state, and the place."""


class Frontier:
    def __init__(
        self,
        atlas: Atlas,
        machines: Sequence[Machine],
        action_count: int,
        samples: int,
        *,
        thorough: bool = False,
        noisy: bool = False,
    ) -> None:
        """A move whose outcome is random needs that many `samples`. `noisy` says that pay is."""
        self.work = 0
        """Outcomes that its searches have weighed."""
        self._atlas, self._machines, self._actions = atlas, machines, range(action_count)
        self._arrivals: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
        self._own_arrivals: dict[tuple[Node, int], Counter[int]] = defaultdict(Counter)
        self._tries: Counter[tuple[int, int, int, int]] = Counter()
        """By machine, state, place and action."""
        self._survival: dict[tuple[int, int, int], int] = {}
        """By machine, state and place entered: steps survived, less those that ended there."""
        self._own_survival: Counter[tuple[Node, int, int]] = Counter()
        self._passed: dict[Node, list[tuple[int, Node, float]]] = {}
        """The ways on from nodes with nothing wanted. Searches share them until the next step."""
        for trail, ended in zip(atlas.trails, atlas.terminated, strict=True):
            node = self.start(trail[0][1])
            for step, (action, place) in enumerate(trail[1:], 2):
                node = self.record(node, action, place, ended and step == len(trail))

        self.is_random = any(len(seen) > 1 for seen in self._own_arrivals.values())
        follows_task = not self.is_random and any(len(seen) > 1 for seen in self._arrivals.values())
        self._thorough = thorough or follows_task or any(one.by_action for one in machines)
        self._samples, self._needed = samples, samples if self.is_random else 1
        self._needed_per_task = max(1, samples // 4) if self.is_random or noisy else 1

    def doubt(self) -> None:
        """Want each move as often as if it were random."""
        self._needed = self._samples
        self._passed.clear()

    def start(self, place: int) -> Node:
        return self._after(((START,) * len(self._machines), place), RESET, place)

    def record(self, node: Node, action: int, arrival: int, terminated: bool) -> Node:
        states, place = node
        self._passed.clear()
        self._arrivals[place, action][arrival] += 1
        self._own_arrivals[node, action][arrival] += 1
        self._own_survival[node, action, arrival] += -1 if terminated else 1
        for number, state in enumerate(states):
            self._tries[number, state, place, action] += 1
            entered = number, state, arrival
            self._survival[entered] = self._survival.get(entered, 0) + (-1 if terminated else 1)
        return self._after(node, action, arrival)

    def is_wanted(self, node: Node, action: int) -> bool:
        states, place = node
        arrivals = self._arrivals.get((place, action))
        if arrivals is None or arrivals.total() < self._needed:
            return True
        usual = max(arrivals, key=arrivals.__getitem__)
        # A move that did nothing may work under another task, as a door does with its key.
        always = self._thorough or usual == place
        return any(
            self._tries[number, state, place, action] < self._needed_per_task
            and (always or (number, state, usual) not in self._survival)
            for number, state in enumerate(states)
        )

    def route(self, start: Node, steps: int) -> dict[Node, int]:
        """The action at each node on the way to the nearest wanted move. Empty if none is within
        `steps`. An unlikely outcome costs as many steps as it takes tries."""
        came_from: dict[Node, tuple[Node, int] | None] = {}
        queue: list[tuple[float, Node, tuple[Node, int] | None]] = [(1.0, start, None)]
        while queue and queue[0][0] <= steps and len(came_from) < MAX_SEARCHED:
            cost, node, origin = heappop(queue)
            if node in came_from:
                continue
            came_from[node] = origin
            if node not in self._passed:
                if wanted := [action for action in self._actions if self.is_wanted(node, action)]:
                    route = {node: min(wanted, key=lambda action: self._haste(node, action))}
                    while origin := came_from[node]:
                        node, route[origin[0]] = origin
                    return route
                self._passed[node] = list(self._ways_on(node))
            for action, following, tries in self._passed[node]:
                self.work += 1
                if following not in came_from:
                    heappush(queue, (cost + tries, following, (node, action)))
        return {}

    def _haste(self, node: Node, action: int) -> int:
        """Moves that stay put come first, since the others leave them behind."""
        return -self._arrivals.get((node[1], action), Counter())[node[1]]

    def _ways_on(self, node: Node) -> Iterator[tuple[int, Node, float]]:
        states, place = node
        for action in self._actions:
            arrivals = self._own_arrivals.get((node, action))
            if arrivals is None or arrivals.total() < self._needed_per_task:
                arrivals = self._arrivals[place, action]
            for arrival, count in arrivals.items():
                survival = (self._survival.get((*at, arrival), 0) for at in enumerate(states))
                if (self._own_survival[node, action, arrival] or min(survival, default=0)) >= 0:
                    yield action, self._after(node, action, arrival), arrivals.total() / count

    def _after(self, node: Node, action: int, arrival: int) -> Node:
        pairs = zip(self._machines, node[0], strict=True)
        return tuple(self._atlas.follow(*pair, action, arrival) for pair in pairs), arrival

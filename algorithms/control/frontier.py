"""The frontier of systematic exploration: the moves left to try, and the shortest path to one.

Moves are first assumed to work alike under every task, so each is tried once, and each observation
is entered once under each task. If the rollouts contradict that, each is tried under each task.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from ..automata.task_machine import START, TaskMachine
from .transition_log import RESET, TransitionLog

MAX_SEARCHED = 50_000
"""The most nodes that one search visits."""
Node = tuple[tuple[int, ...], int]
"""Each machine's task, and the observation id."""


class Frontier:
    """Counts what has been tried under each of several task machines."""

    def __init__(
        self,
        log: TransitionLog,
        machines: Sequence[TaskMachine],
        action_count: int,
        samples: int,
        *,
        per_task: bool = False,
        noisy: bool = False,
    ) -> None:
        """Start from the steps in the `log`.

        If any move is random, each needs `samples` tries. `per_task` asks for each move under each
        task, and `noisy` says that the rewards are random.
        """
        self.search_cost = 0
        """The number of edges that its searches have examined."""
        self._log, self._machines, self._actions = log, machines, range(action_count)
        self._outcomes: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
        """The next observations, by observation and action."""
        self._node_outcomes: dict[tuple[Node, int], Counter[int]] = defaultdict(Counter)
        """The next observations, by node and action."""
        self._tries: Counter[tuple[int, int, int, int]] = Counter()
        """By machine, task, observation and action."""
        self._survival: dict[tuple[int, int, int], int] = {}
        """Steps that went on less those that terminated, by machine, task and next observation."""
        self._node_survival: Counter[tuple[Node, int, int]] = Counter()
        """The same difference, by node, action and next observation."""
        self._edges: dict[Node, list[tuple[int, Node, float]]] = {}
        """A cache of the edges out of fully explored nodes, which lasts until the next step."""
        for trace, terminated in zip(log.traces, log.terminated, strict=True):
            node = self.start(trace[0][1])
            for count, (action, next_id) in enumerate(trace[1:], 2):
                node = self.record(node, action, next_id, terminated and count == len(trace))

        self.is_random = any(len(ids) > 1 for ids in self._node_outcomes.values())
        tasks_differ = not self.is_random and any(len(ids) > 1 for ids in self._outcomes.values())
        self._per_task = per_task or tasks_differ or any(m.uses_actions for m in machines)
        self._samples, self._needed = samples, samples if self.is_random else 1
        self._needed_per_task = max(1, samples // 4) if self.is_random or noisy else 1

    def assume_random(self) -> None:
        """Ask for as many tries of each move as if it were random."""
        self._needed = self._samples
        self._edges.clear()

    def start(self, observation_id: int) -> Node:
        """Return the node after a reset to this observation."""
        before = (START,) * len(self._machines), observation_id
        return self._next_node(before, RESET, observation_id)

    def record(self, node: Node, action: int, next_id: int, terminated: bool) -> Node:
        """Count a step, and return the node that it leads to."""
        tasks, observation_id = node
        survived = -1 if terminated else 1
        self._edges.clear()
        self._outcomes[observation_id, action][next_id] += 1
        self._node_outcomes[node, action][next_id] += 1
        self._node_survival[node, action, next_id] += survived
        for machine, task in enumerate(tasks):
            self._tries[machine, task, observation_id, action] += 1
            entered = machine, task, next_id
            self._survival[entered] = self._survival.get(entered, 0) + survived
        return self._next_node(node, action, next_id)

    def needs_try(self, node: Node, action: int) -> bool:
        """Whether this action is still to be tried at this node."""
        tasks, observation_id = node
        outcomes = self._outcomes.get((observation_id, action))
        if outcomes is None or outcomes.total() < self._needed:
            return True
        likeliest = max(outcomes, key=outcomes.__getitem__)
        # A move that did nothing may work under another task, as a door does with its key.
        per_task = self._per_task or likeliest == observation_id
        return any(
            self._tries[machine, task, observation_id, action] < self._needed_per_task
            and (per_task or (machine, task, likeliest) not in self._survival)
            for machine, task in enumerate(tasks)
        )

    def shortest_path(self, start: Node, steps: int) -> dict[Node, int]:
        """Return the action at each node on the way to the nearest move to try, by Dijkstra.

        It is empty if none is within `steps`. An unlikely outcome costs its expected tries.
        """
        came_from: dict[Node, tuple[Node, int] | None] = {}
        queue: list[tuple[float, Node, tuple[Node, int] | None]] = [(1.0, start, None)]
        while queue and queue[0][0] <= steps and len(came_from) < MAX_SEARCHED:
            cost, node, origin = heappop(queue)
            if node in came_from:
                continue
            came_from[node] = origin
            if node not in self._edges:
                if untried := [action for action in self._actions if self.needs_try(node, action)]:
                    # Moves that stay put come first, since the others leave them behind.
                    path = {node: max(untried, key=lambda action: self._self_loops(node, action))}
                    while origin := came_from[node]:
                        node, path[origin[0]] = origin
                    return path
                self._edges[node] = list(self._safe_edges(node))
            for action, next_node, tries in self._edges[node]:
                self.search_cost += 1
                if next_node not in came_from:
                    heappush(queue, (cost + tries, next_node, (node, action)))
        return {}

    def _self_loops(self, node: Node, action: int) -> int:
        """Return how often this move has left the observation unchanged."""
        return self._outcomes.get((node[1], action), Counter())[node[1]]

    def _safe_edges(self, node: Node) -> Iterator[tuple[int, Node, float]]:
        """Yield each action, next node and expected tries, but for those that mostly terminate."""
        tasks, observation_id = node
        for action in self._actions:
            outcomes = self._node_outcomes.get((node, action))
            if outcomes is None or outcomes.total() < self._needed_per_task:
                outcomes = self._outcomes[observation_id, action]
            for next_id, count in outcomes.items():
                survival = (self._survival.get((*pair, next_id), 0) for pair in enumerate(tasks))
                if (self._node_survival[node, action, next_id] or min(survival, default=0)) >= 0:
                    yield action, self._next_node(node, action, next_id), outcomes.total() / count

    def _next_node(self, node: Node, action: int, next_id: int) -> Node:
        pairs = zip(self._machines, node[0], strict=True)
        return tuple(self._log.next_task(*pair, action, next_id) for pair in pairs), next_id

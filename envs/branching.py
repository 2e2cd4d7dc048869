"""Sparse environments whose tasks branch. Their observations and actions are `TaskGrid`'s."""

import numpy as np

from .task_grid import TaskGrid, unchanging_tasks


class Workshop(TaskGrid):
    """On a 6x6 floor, an idle worker takes on one of two jobs by entering its first station.

    Reward: the short job pays 1 for a round of 4 steps. The long one pays 5 for a round of 16,
        which is more per step, so a short-sighted learner picks the wrong one.
    """

    def __init__(self) -> None:
        jobs = {1.0: [(0, 0), (0, 2)], 5.0: [(4, 0), (5, 3), (3, 5), (2, 2)]}
        successor = unchanging_tasks(5, 6, 6)
        pay = np.zeros(successor.shape)
        stages = iter(range(1, len(successor)))
        for wage, (*stations, last) in jobs.items():
            task = 0
            for station in stations:
                successor[task, *station] = task = next(stages)
            successor[task, *last], pay[task, *last] = 0, wage
        super().__init__(successor=successor, pay=pay)


class Courier(TaskGrid):
    """On a slippery 7x7 grid, fetch three parcels in any order and bring them to the depot.

    The task is the set of parcels carried, as bits. Stepping into the pond loses them all.
    Reward: 1 for each full delivery, after which new parcels wait.
    """

    def __init__(self, *, slip: float = 0.1) -> None:
        parcels, depot, pond = [(1, 5), (5, 6), (6, 2)], (1, 1), (3, 3)
        successor = unchanging_tasks(2 ** len(parcels), 7, 7)
        pay = np.zeros(successor.shape)
        for bit, parcel in enumerate(parcels):
            successor[:, *parcel] |= 1 << bit
        successor[:, *pond] = 0
        successor[-1, *depot], pay[-1, *depot] = 0, 1
        super().__init__(successor=successor, pay=pay, slip=slip)

"""A simulated store: shoppers with habits walk its aisles, and a noisy sensor follows them.

The floor is 60 by 40 m. Twelve aisles run from front to back and three corridors cross them.
Everyone enters at the front left, works through the list of their habit, and queues at a till.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

CORRIDORS = np.array([2.5, 18.5, 37.5])  # y
ENTRANCE = (2.5, 0.5)
TILLS = (42.5, 47.5, 52.5)  # x, at the front wall

# Each shelf's aisle (x), the middle of its stretch (y), and the usual length of a stop in seconds.
SHELVES = {
    "fruit": (2.5, 11, 20),
    "vegetables": (7.5, 27, 25),
    "bread": (12.5, 32, 10),
    "clothes": (12.5, 9, 60),
    "cereal": (17.5, 26, 8),
    "toys": (22.5, 11, 45),
    "pasta": (27.5, 27, 8),
    "meat": (32.5, 33, 25),
    "cleaning": (32.5, 9, 10),
    "dairy": (42.5, 32, 10),
    "snacks": (42.5, 12, 10),
    "frozen": (52.5, 27, 15),
    "drinks": (57.5, 12, 12),
}


class Stop(NamedTuple):
    """A point on a path, with the time spent there. A corner is a stop of no seconds."""

    x: float
    y: float
    seconds: float = 0.0
    floor: int = 0


LIFT = Stop(17.5, 18.5, 8.0)


class Habit(NamedTuple):
    """A kind of shopper: their share of all shoppers, walking speed and shopping list."""

    share: float
    speed: float  # metres a second
    shelves: tuple[str, ...]


# The lists cross, so where someone goes next depends on where they have been.
HABITS = {
    "weekly shop": Habit(
        0.3, 0.8, ("fruit", "vegetables", "bread", "pasta", "meat", "dairy", "frozen", "drinks")
    ),
    "breakfast": Habit(0.25, 1.2, ("bread", "cereal", "dairy", "snacks")),
    "dinner": Habit(0.25, 1.0, ("vegetables", "meat", "pasta", "cleaning")),
    "browsing": Habit(0.2, 0.6, ("clothes", "toys", "cereal", "toys", "snacks", "drinks")),
}
SKIP_PROBABILITY = 0.1  # for each shelf on a list


def simulate_store(
    shoppers: int = 300, *, noise: float = 0.3, rate: float = 5.0, linger: float = 0, seed: int = 0
) -> pa.Table:
    """Simulate the tracks of shoppers in a store of 60 by 40 m, one entering each minute.

    Parameters
    ----------
    shoppers : int
        The number of tracks. Each shopper has one of four habits.
    noise : float
        The sensor's standard deviation in metres. It does not change the true paths.
    rate : float
        Fixes a second.
    linger : float
        Seconds added to each stop at a shelf. Without it, few stops last two minutes.
    seed : int
        The same seed gives the same table.

    Returns
    -------
    pyarrow.Table
        One row a fix: `track_id`, `time` in seconds, `x` and `y` in metres, and the true `habit`.

    Examples
    --------
    >>> from wayfold.envs.store import simulate_store
    >>> simulate_store(3, rate=1).column_names
    ['track_id', 'time', 'x', 'y', 'habit']
    """
    path_rng, noise_rng = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(2))
    names = list(HABITS)
    habits = path_rng.choice(len(names), shoppers, p=[habit.share for habit in HABITS.values()])
    trips = []
    for shopper, habit in enumerate(habits):
        seconds, x, y = _shopping_trip(HABITS[names[habit]], linger, path_rng)
        time = np.arange(0, seconds[-1], 1 / rate)
        errors = noise_rng.normal(0, noise, (2, len(time)))
        columns = {
            "track_id": np.full(len(time), shopper),
            "time": 60 * shopper + time,
            "x": np.interp(time, seconds, x) + errors[0],
            "y": np.interp(time, seconds, y) + errors[1],
            "habit": pa.DictionaryArray.from_arrays(np.full(len(time), habit, np.int8), names),
        }
        trips.append(pa.table(columns))
    return pa.concat_tables(trips)


def _shopping_trip(habit: Habit, linger: float, rng: np.random.Generator) -> NDArray:
    """Return the time, x and y of every corner and stop of one trip: (3, points)."""
    speed = habit.speed * rng.lognormal(0, 0.15)
    stops = shelf_stops(habit, linger, rng)
    till = rng.choice(TILLS)
    stops += [Stop(till, 4.0, rng.lognormal(3.4, 0.5)), Stop(till, 0.5)]
    return timed_path(add_corners([Stop(*ENTRANCE), *stops], rng), speed)[:3]


def shelf_stops(
    habit: Habit, linger: float, rng: np.random.Generator, upstairs: Collection[str] = ()
) -> list[Stop]:
    """Draw the stops that a shopper with this habit makes at the shelves."""
    stops = []
    for shelf in habit.shelves:
        aisle, middle, usual_seconds = SHELVES[shelf]
        count = 0 if rng.random() < SKIP_PROBABILITY else 1 + rng.poisson(usual_seconds / 30)
        for _ in range(count):
            x, y = aisle + rng.uniform(-1, 1), middle + rng.uniform(-3, 3)
            seconds = linger + usual_seconds * rng.lognormal(-0.3, 0.5)
            stops.append(Stop(x, y, seconds, shelf in upstairs))
    return stops


def add_corners(stops: Sequence[Stop], rng: np.random.Generator) -> list[Stop]:
    """Return the stops with the corners between them, and the lift between floors."""
    path = [stops[0]]
    for stop in stops[1:]:
        legs = [stop]
        if stop.floor != path[-1].floor:
            legs = [LIFT._replace(floor=path[-1].floor), LIFT._replace(floor=stop.floor), stop]
        for leg in legs:
            last = path[-1]
            if leg.x // 5 != last.x // 5:  # another aisle
                lengths = np.abs(CORRIDORS - last.y) + np.abs(CORRIDORS - leg.y)
                lane = CORRIDORS[(lengths + rng.gumbel(0, 3, 3)).argmin()] + rng.uniform(-1, 1)
                path += [Stop(x, lane, floor=leg.floor) for x in (last.x, leg.x)]
            path.append(leg)
    return path


def timed_path(path: Sequence[Stop], speed: float) -> NDArray:
    """Return the time, x, y and floor on reaching and on leaving each stop: (4, 2 * stops)."""
    x, y, waits, floor = np.array(path, dtype=float).T
    walking_times = np.hypot(np.diff(x, prepend=x[0]), np.diff(y, prepend=y[0])) / speed
    seconds = np.column_stack([walking_times, waits]).cumsum()
    return np.array([seconds, x.repeat(2), y.repeat(2), floor.repeat(2)])

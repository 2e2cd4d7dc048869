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

# Each shelf's aisle (x), the middle of its stretch (y), and a usual stop in seconds.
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
    x: float
    y: float
    seconds: float = 0.0
    floor: int = 0


LIFT = Stop(17.5, 18.5, 8.0)


class Habit(NamedTuple):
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
SKIPS = 0.1  # of the shelves on a list


def simulate_store(
    shoppers: int = 300, *, noise: float = 0.3, rate: float = 5.0, linger: float = 0, seed: int = 0
) -> pa.Table:
    """`track_id`, `time`, `x`, `y` and `habit`, at `rate` fixes a second.

    `noise` is the sensor's standard deviation in metres. It does not change the true paths.
    `linger` adds that many seconds to each stop at a shelf. Few last two minutes without it.
    """
    walking, sensor = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(2))
    names = list(HABITS)
    habits = walking.choice(len(names), shoppers, p=[habit.share for habit in HABITS.values()])
    trips = []
    for shopper, habit in enumerate(habits):
        seconds, x, y = _trip(HABITS[names[habit]], linger, walking)
        time = np.arange(0, seconds[-1], 1 / rate)
        errors = sensor.normal(0, noise, (2, len(time)))
        columns = {
            "track_id": np.full(len(time), shopper),
            "time": 60 * shopper + time,
            "x": np.interp(time, seconds, x) + errors[0],
            "y": np.interp(time, seconds, y) + errors[1],
            "habit": pa.DictionaryArray.from_arrays(np.full(len(time), habit, np.int8), names),
        }
        trips.append(pa.table(columns))
    return pa.concat_tables(trips)


def _trip(habit: Habit, linger: float, rng: np.random.Generator) -> NDArray:
    """The times, x and y of every corner and stop."""
    speed = habit.speed * rng.lognormal(0, 0.15)
    stops = shelf_stops(habit, linger, rng)
    till = rng.choice(TILLS)
    stops += [Stop(till, 4.0, rng.lognormal(3.4, 0.5)), Stop(till, 0.5)]
    return timed(route([Stop(*ENTRANCE), *stops], rng), speed)[:3]


def shelf_stops(
    habit: Habit, linger: float, rng: np.random.Generator, upstairs: Collection[str] = ()
) -> list[Stop]:
    stops = []
    for shelf in habit.shelves:
        aisle, middle, usual = SHELVES[shelf]
        for _ in range(0 if rng.random() < SKIPS else 1 + rng.poisson(usual / 30)):
            place = aisle + rng.uniform(-1, 1), middle + rng.uniform(-3, 3)
            stops.append(Stop(*place, linger + usual * rng.lognormal(-0.3, 0.5), shelf in upstairs))
    return stops


def route(stops: Sequence[Stop], rng: np.random.Generator) -> list[Stop]:
    """The stops with the corners between them, and the lift between floors."""
    way = [stops[0]]
    for stop in stops[1:]:
        legs = [stop]
        if stop.floor != way[-1].floor:
            legs = [LIFT._replace(floor=way[-1].floor), LIFT._replace(floor=stop.floor), stop]
        for leg in legs:
            last = way[-1]
            if leg.x // 5 != last.x // 5:  # another aisle
                lengths = np.abs(CORRIDORS - last.y) + np.abs(CORRIDORS - leg.y)
                lane = CORRIDORS[(lengths + rng.gumbel(0, 3, 3)).argmin()] + rng.uniform(-1, 1)
                way += [Stop(x, lane, floor=leg.floor) for x in (last.x, leg.x)]
            way.append(leg)
    return way


def timed(way: Sequence[Stop], speed: float) -> NDArray:
    """The times, x, y and floor at which each stop is reached, and left."""
    x, y, waits, floor = np.array(way, dtype=float).T
    walks = np.hypot(np.diff(x, prepend=x[0]), np.diff(y, prepend=y[0])) / speed
    seconds = np.column_stack([walks, waits]).cumsum()
    return np.array([seconds, x.repeat(2), y.repeat(2), floor.repeat(2)])

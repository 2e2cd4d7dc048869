"""The simulated store as its positioning system exports it: tags on carts, day and night.

A cart waits in the cart park, is taken round the store, pays at a till and is pushed back.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import product
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .store import ENTRANCE, HABITS, SHELVES, TILLS, Stop, add_corners, shelf_stops, timed_path

TIME_ZONE = "Europe/Helsinki"
OPENS, LAST_ENTRY = 8 * 3600, 20 * 3600
MIN_PARKING, MEAN_EXTRA_PARKING = 600, 1200  # seconds
CART_PARK = (0.0, -8.0, 10.0, -3.0)
UPSTAIRS = ("clothes", "toys")
DISPLAY = (37.5, 11.0)
DRAWN_TO_DISPLAY = 0.2  # of the shoppers
PARKED = -1
Point = tuple[float, float]


def simulate_carts(
    days: int = 1,
    *,
    carts: int = 10,
    staff: int = 0,
    floors: int = 1,
    display: Point | None = DISPLAY,
    sleep_after: float | None = None,
    first_day: str = "2024-03-04",
    noise: float = 0.3,
    rate: float = 1.0,
    seed: int = 0,
) -> Iterator[pa.Table]:
    """Simulate a store's daily exports from tags on carts that are used again and again.

    Parameters
    ----------
    days : int
        The number of days, each from midnight to midnight in Helsinki.
    carts : int
        The number of carts, each with one tag.
    staff : int
        The number of tags on staff, who move between the shelves in opening hours.
    floors : {1, 2}
        With two floors, clothes and toys are upstairs, and there is a `floor` column.
    display : (float, float) or None
        The x and y of a display at which a fifth of the shoppers stop.
    sleep_after : float, optional
        A tag stops reporting once it has been parked for this many seconds.
    first_day : str
        The first date, in ISO format.
    noise : float
        The sensor's standard deviation in metres.
    rate : float
        Fixes a second.
    seed : int
        The same seed gives the same tables.

    Yields
    ------
    pyarrow.Table
        One day's fixes: `tag`, `time`, `x`, `y` and `true_trip`. `true_trip` numbers the shopping
        trips, and is -1 for a parked cart and for the staff.

    Examples
    --------
    >>> from wayfold.envs.carts import simulate_carts
    >>> (day,) = simulate_carts(1, carts=2, rate=0.1)
    >>> day.column_names, day.num_rows
    (['tag', 'time', 'x', 'y', 'true_trip'], 17280)
    """
    path_rng, noise_rng = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(2))
    upstairs = UPSTAIRS if floors > 1 else ()
    tags = [f"cart-{n + 1}" for n in range(carts)] + [f"staff-{n + 1}" for n in range(staff)]
    parked_at, trips = [_parking_position(path_rng) for _ in range(carts)], 0
    midnight = datetime.fromisoformat(first_day).replace(tzinfo=ZoneInfo(TIME_ZONE))
    for _ in range(days):
        tomorrow, parts = midnight + timedelta(days=1), []
        for number in range(len(tags)):
            time = np.arange(0, tomorrow.timestamp() - midnight.timestamp(), 1 / rate)
            if number < carts:
                knots, trip_bounds = _cart_day(parked_at[number], display, upstairs, path_rng)
                parked_at[number] = Stop(*knots[1:3, -1])
                passed = np.searchsorted(trip_bounds, time)
                trip = np.where(passed % 2, trips + passed // 2, PARKED)
                trips += len(trip_bounds) // 2
                parked_for = time - np.append(-np.inf, trip_bounds)[passed]
                is_reported = (trip != PARKED) | (parked_for <= (sleep_after or np.inf))
            else:
                knots, trip = _staff_shift(upstairs, path_rng), np.full(len(time), PARKED)
                is_reported = (time >= OPENS) & (time < LAST_ENTRY)
            time = time[is_reported]
            errors = noise_rng.normal(0, noise, (2, len(time)))
            milliseconds = (1000 * (midnight.timestamp() + time)).round().astype(np.int64)
            columns = {
                "tag": pa.DictionaryArray.from_arrays(np.full(len(time), number, np.int32), tags),
                "time": pa.array(milliseconds, pa.timestamp("ms", "UTC")),
                "x": (np.interp(time, knots[0], knots[1]) + errors[0]).round(3),
                "y": (np.interp(time, knots[0], knots[2]) + errors[1]).round(3),
                "true_trip": trip[is_reported].astype(np.int32),
            }
            if upstairs:
                columns["floor"] = np.interp(time, knots[0], knots[3]).round().astype(np.int8)
            parts.append(pa.table(columns))
        midnight = tomorrow
        yield pa.concat_tables(parts)


def store_zones(floors: int = 1) -> pa.Table:
    """Return named rectangles that cover the simulated store.

    Parameters
    ----------
    floors : {1, 2}
        The same as was given to `simulate_carts`.

    Returns
    -------
    pyarrow.Table
        One row a zone: `name`, `x_min`, `y_min`, `x_max`, `y_max` and `floor`.

    Examples
    --------
    >>> from wayfold.envs.carts import store_zones
    >>> store_zones()["name"][:3].to_pylist()
    ['cart park', 'outside', 'tills']
    """
    zones = [
        ("cart park", *CART_PARK, 0),
        ("outside", 0, -8, 60, 0, 0),
        ("tills", 40, -2.5, 55, 0.5, 0),
        ("queue", 40, 0.5, 55, 5, 0),
        ("entrance", 0, 0, 10, 5, 0),
    ]
    for name, south, north in (("front", 0, 5), ("middle", 16.5, 20.5), ("back", 36.2, 40)):
        for index, side in enumerate(("left", "centre", "right")):
            zones.append((f"{name} {side}", 20 * index, south, 20 * index + 20, north, 0))
    shelves = {(aisle // 5, middle > 18.5): name for name, (aisle, middle, _) in SHELVES.items()}
    for aisle, is_back in product(range(12), (False, True)):
        south, north = (20.5, 36.2) if is_back else (5, 16.5)
        box, shelf = (5 * aisle, south, 5 * aisle + 5, north), shelves.get((aisle, is_back))
        if floors > 1 and shelf in UPSTAIRS:
            zones.append((str(shelf), *box, 1))
            shelf = None
        zones.append((shelf or f"aisle {aisle + 1}{'ab'[is_back]}", *box, 0))
    if floors > 1:
        zones.append(("gallery", 10, 0, 25, 20.5, 1))
    names = ("name", "x_min", "y_min", "x_max", "y_max", "floor")
    return pa.table(list(zip(*zones, strict=True)), names=names)


def _parking_position(rng: np.random.Generator) -> Stop:
    return Stop(*rng.uniform(np.add(CART_PARK[:2], 1), np.add(CART_PARK[2:], -1)))


def _cart_day(
    parking: Stop, display: Point | None, upstairs: tuple[str, ...], rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Return a cart's path (4, knots), and the times at which its trips begin and end, in turn."""
    habits, knots, trip_bounds = list(HABITS.values()), [timed_path([parking], 1.0)], []
    now = OPENS + rng.exponential(MEAN_EXTRA_PARKING)
    while now < LAST_ENTRY:
        habit = habits[rng.choice(len(habits), p=[habit.share for habit in habits])]
        stops = [Stop(*ENTRANCE), *shelf_stops(habit, 0, rng, upstairs)]
        till = rng.choice(TILLS)
        stops.append(Stop(till, 4.0, rng.lognormal(3.4, 0.5)))
        if display and rng.random() < DRAWN_TO_DISPLAY:
            x, y = display + rng.uniform(-1, 1, 2)
            _insert_on_the_way(stops, Stop(x, y, 20 * rng.lognormal(-0.3, 0.5)))
        paying = [Stop(till, -1.0, rng.lognormal(3.4, 0.4)), Stop(till, -5.0)]
        path = [parking, *add_corners(stops, rng), *paying, parking := _parking_position(rng)]
        knots.append(timed_path(path, habit.speed * rng.lognormal(0, 0.15)))
        knots[-1][0] += now
        trip_bounds += [now, knots[-1][0, -1]]
        now = trip_bounds[-1] + MIN_PARKING + rng.exponential(MEAN_EXTRA_PARKING)
    return np.hstack(knots), np.array(trip_bounds)


def _insert_on_the_way(stops: list[Stop], extra: Stop) -> None:
    """Insert the extra stop where it makes the shortest detour."""
    xy = np.array(stops)[:, :2]
    away = np.abs(xy - extra[:2]).sum(axis=1) + 100 * np.array([stop.floor for stop in stops])
    detours = away[:-1] + away[1:] - np.abs(np.diff(xy, axis=0)).sum(axis=1)
    stops.insert(int(detours.argmin()) + 1, extra)


def _staff_shift(upstairs: tuple[str, ...], rng: np.random.Generator) -> NDArray:
    """Return the path (4, knots) of a member of staff, who fills one shelf after another."""
    stops, habits = [Stop(*ENTRANCE, OPENS)], list(HABITS.values())
    while sum(stop.seconds for stop in stops) < LAST_ENTRY:
        stops += shelf_stops(habits[rng.integers(len(habits))], 120, rng, upstairs)
    return timed_path(add_corners(stops, rng), 1.2)

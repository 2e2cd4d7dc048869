"""A simulated city: commuters whose habits drift, and the GPS loggers that follow them.

Everybody has a home of their own, and shares the offices, cafés, shops, gyms and parks. A person
has a few favourites of each kind, mostly near home or work, and now and then replaces one. A
working day and a day off each have a usual order, in which any outing may be left out.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

SIDE = 10_000.0  # metres
SOUTH_WEST = (48.10, 11.50)  # latitude and longitude
METRES_PER_DEGREE = 111_200.0
FIRST_DAY = np.datetime64("2024-03-04T00:00:00")  # a Monday
HOUR, DAY = 3600, 86_400
DAY_BEGINS, DAY_ENDS = 5 * HOUR, DAY - 60  # A logger is on between these times.
MIN_LAST_STAY = HOUR  # at home. An outing that would shorten it further is left out.

PUBLIC_PLACES = {"office": 15, "cafe": 30, "shop": 20, "gym": 8, "park": 8}
FAVOURITE_SHARES = (0.65, 0.25, 0.1)  # of the outings of a kind that go to each favourite
EXPLORATION = 0.1  # the probability that an outing goes to no favourite, but anywhere near
JOB_DRIFT = 0.2  # People change their job this much as often as another favourite.
REACH = 2000.0  # metres, over which a place's appeal falls by a factor of e
SPEED, MIN_TRAVEL_SECONDS = 8.0, 180.0


class Outing(NamedTuple):
    """One item of a day's plan."""

    kind: str
    probability: float
    hours: float
    """The median length of the stay."""


WORKING_DAY = (
    Outing("gym", 0.15, 1.0),
    Outing("office", 1.0, 3.8),
    Outing("cafe", 0.6, 0.7),
    Outing("office", 1.0, 3.8),
    Outing("shop", 0.4, 0.4),
    Outing("home", 0.8, 1.0),
    Outing("gym", 0.2, 1.0),
)
DAY_OFF = (
    Outing("shop", 0.6, 0.7),
    Outing("home", 0.5, 1.5),
    Outing("park", 0.6, 2.0),
    Outing("cafe", 0.5, 1.2),
)


def city_stays(
    people: int = 100, days: int = 28, *, drift: float = 0.05, seed: int = 0
) -> pa.Table:
    """Simulate where the commuters of a city of 10 by 10 km stay, day after day.

    Parameters
    ----------
    people : int
        The number of commuters.
    days : int
        The number of days, from Monday 4 March 2024. Each person's day is one track.
    drift : float
        The probability, on each day, that a person finds a new favourite café, and the same for
        shops, gyms and parks. Jobs change a fifth as often.
    seed : int
        The same seed gives the same table.

    Returns
    -------
    pyarrow.Table
        One row a stay, by person and time: `track_id`, `person_id`, `start`, `end`, the name of
        the `place`, and its `lat` and `lon`.

    Examples
    --------
    >>> from wayfold.envs.city import city_stays
    >>> city_stays(2, days=1).column_names
    ['track_id', 'person_id', 'start', 'end', 'place', 'lat', 'lon']
    """
    city_rng, *person_rngs = np.random.default_rng(seed).spawn(1 + people)
    city, rows = _City(people, city_rng), []
    for person, rng in enumerate(person_rngs):
        commuter = _Commuter(city, person, rng)
        for day in range(days):
            commuter.change_habits(drift)
            for place, start, end in commuter.spend_day(is_day_off=day % 7 >= 5):
                rows.append(
                    (person * days + day, person, place, day * DAY + start, day * DAY + end)
                )
    track, person_id, places, starts, ends = np.array(rows, np.int64).reshape(-1, 5).T
    lat, lon = _to_degrees(city.positions[places])
    times = {"start": FIRST_DAY + starts, "end": FIRST_DAY + ends}
    where = {"place": pa.array(city.names).take(places), "lat": lat, "lon": lon}
    return pa.table({"track_id": track, "person_id": person_id} | times | where)


def simulate_city(
    people: int = 100,
    days: int = 28,
    *,
    drift: float = 0.05,
    interval: int = 120,
    noise: float = 10.0,
    seed: int = 0,
) -> pa.Table:
    """Simulate the GPS tracks of the commuters of `city_stays`, who travel in straight lines.

    Parameters
    ----------
    people, days, drift, seed
        As for `city_stays`, which gives the true stays for the same values.
    interval : int
        Seconds between fixes. A logger is on from five in the morning until midnight.
    noise : float
        The logger's standard deviation in metres.

    Returns
    -------
    pyarrow.Table
        One row a fix: `track_id`, `person_id`, `time`, `lat` and `lon`.

    Examples
    --------
    >>> from wayfold.envs.city import simulate_city
    >>> tracks = simulate_city(2, days=1, interval=600)
    >>> tracks.column_names, tracks.num_rows
    (['track_id', 'person_id', 'time', 'lat', 'lon'], 228)
    """
    stays = city_stays(people, days, drift=drift, seed=seed)
    of_day = np.arange(DAY_BEGINS, DAY_ENDS, interval)
    track = np.arange(people * days).repeat(len(of_day))
    seconds = track % days * DAY + np.tile(of_day, people * days)

    # The people's times are laid end to end, so that one interpolation serves them all.
    corners = np.column_stack([stays[name].to_numpy() - FIRST_DAY for name in ("start", "end")])
    corners = corners.astype(np.int64) + stays["person_id"].to_numpy()[:, None] * days * DAY
    laid_out = seconds + track // days * days * DAY
    errors = np.random.default_rng(seed).normal(0, noise, (len(track), 2))
    columns = {"track_id": track, "person_id": track // days, "time": FIRST_DAY + seconds}
    for name, origin, error in zip(("lat", "lon"), SOUTH_WEST, _to_degrees(errors), strict=True):
        true = np.interp(laid_out, corners.ravel(), stays[name].to_numpy().repeat(2))
        columns[name] = true + error - origin
    return pa.table(columns)


class _City:
    """The places: the public ones, which are denser in the centre, and then the homes."""

    def __init__(self, people: int, rng: np.random.Generator) -> None:
        self.kinds = np.repeat(list(PUBLIC_PLACES), list(PUBLIC_PLACES.values()))
        self.names = [f"{kind} {i + 1}" for kind, n in PUBLIC_PLACES.items() for i in range(n)]
        self.names += [f"home {person + 1}" for person in range(people)]
        self.appeal = rng.lognormal(0, 0.8, len(self.kinds))
        public = SIDE * rng.beta(3, 3, (len(self.kinds), 2))
        self.positions = np.vstack([public, rng.uniform(0, SIDE, (people, 2))])

    def choose(self, kind: str, near: int, rng: np.random.Generator) -> int:
        """Draw a place of this kind, by its appeal and its distance from the place `near`."""
        places = np.flatnonzero(self.kinds == kind)
        log_weights = np.log(self.appeal[places]) - self.distance(places, near) / REACH
        return int(places[(log_weights + rng.gumbel(size=len(places))).argmax()])

    def distance(self, places: NDArray | int, other: int) -> NDArray:
        return np.linalg.norm(self.positions[places] - self.positions[other], axis=-1)


class _Commuter:
    """One person, with their favourites of each kind, the dearest first."""

    def __init__(self, city: _City, person: int, rng: np.random.Generator) -> None:
        self._city, self._rng, self._home = city, rng, len(city.kinds) + person
        self._leaves_home = rng.normal(7.8, 0.6) * HOUR
        self._favourites = {"home": [self._home]}
        for kind in PUBLIC_PLACES:
            count = 1 if kind == "office" else len(FAVOURITE_SHARES)
            self._favourites[kind] = [self._discover(kind) for _ in range(count)]

    def change_habits(self, drift: float) -> None:
        """Perhaps find a new favourite of each kind, which pushes the others down."""
        for kind in PUBLIC_PLACES:
            if self._rng.random() < drift * (JOB_DRIFT if kind == "office" else 1):
                self._favourites[kind] = [self._discover(kind), *self._favourites[kind][:-1]]

    def spend_day(self, *, is_day_off: bool) -> list[list[float]]:
        """Return the place, start and end of each stay. The day begins and ends at home."""
        rng, home = self._rng, self._home
        leaves = self._leaves_home + rng.normal(2.5 if is_day_off else 0, 0.3) * HOUR
        stays = [[home, DAY_BEGINS, max(leaves, DAY_BEGINS + HOUR / 2)]]
        for outing in DAY_OFF if is_day_off else WORKING_DAY:
            place, seconds = self._pick(outing.kind), outing.hours * HOUR * rng.lognormal(0, 0.2)
            back_home = stays[-1][2] + self._travel(int(stays[-1][0]), place) + seconds
            back_home += self._travel(place, home)
            if rng.random() < outing.probability and back_home < DAY_ENDS - MIN_LAST_STAY:
                self._go(stays, place, seconds)
        self._go(stays, home, 0)
        stays[-1][2] = DAY_ENDS
        return stays

    def _go(self, stays: list[list[float]], place: int, seconds: float) -> None:
        if place != stays[-1][0]:
            arrives = stays[-1][2] + self._travel(int(stays[-1][0]), place)
            stays.append([place, arrives, arrives])
        stays[-1][2] += seconds

    def _pick(self, kind: str) -> int:
        favourites = self._favourites[kind]
        if len(favourites) == 1:
            return favourites[0]
        if self._rng.random() < EXPLORATION:
            return self._discover(kind)
        return favourites[np.searchsorted(np.cumsum(FAVOURITE_SHARES)[:-1], self._rng.random())]

    def _discover(self, kind: str) -> int:
        near = self._favourites["office"][0] if kind == "cafe" else self._home
        return self._city.choose(kind, near, self._rng)

    def _travel(self, origin: int, place: int) -> float:
        return MIN_TRAVEL_SECONDS + float(self._city.distance(place, origin)) / SPEED


def _to_degrees(metres: NDArray) -> tuple[NDArray, NDArray]:
    """Convert (N, 2) metres east and north of the city's corner to latitudes and longitudes."""
    south, west = SOUTH_WEST
    east, north = metres.T / METRES_PER_DEGREE
    return south + north, west + east / np.cos(np.radians(south))

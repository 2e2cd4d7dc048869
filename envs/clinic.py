"""A simulated eye clinic, whose badges report a row for each stay in a room.

Patients check in, and wait before each test and before they see a doctor. Waits are long, and grow
through the morning. A badge near the waiting room's door sometimes flickers into the corridor.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

FIRST_DAY = np.datetime64("2024-03-04T00:00:00")  # a Monday
OPENS, LAST_ARRIVAL, BUSIEST = 8.0, 16.0, 10.5  # hours of the day
PATIENTS_A_DAY = 40
WAITING, CORRIDOR = "waiting", "corridor"
WAIT_MINUTES, WALK_SECONDS = 13.0, 25.0  # medians
FLICKER_PROBABILITY = 0.3  # in each wait

PATHWAYS = {
    "glaucoma": (0.45, ("acuity", "fields", "scan", "doctor")),
    "retina": (0.35, ("acuity", "drops", "scan", "doctor")),
    "review": (0.2, ("acuity", "scan", "doctor")),
}
"""Each pathway's share of the patients, and its steps."""
STEP_MINUTES = {"reception": 2, "acuity": 6, "fields": 14, "drops": 2, "scan": 7, "doctor": 12}
_ROOMS = {"fields": ("HFA1", "HFA2"), "scan": ("OCT",), "doctor": ("consult 1", "consult 2")}
LAYOUTS = {1: _ROOMS, 2: _ROOMS | {"acuity": ("triage",), "fields": ("HFA1", "HFA2", "HFA3")}}
"""The rooms in which a step may be taken. Any other step has a room of its own name."""


def simulate_clinic(
    patients: int = 200, *, layout: int = 1, scale: float = 1.0, seed: int = 0
) -> pa.Table:
    """Simulate the stays of a clinic's patients, forty on each weekday from 4 March 2024.

    Parameters
    ----------
    patients : int
        The number of journeys.
    layout : {1, 2}
        The second layout has a room `triage` in place of `acuity`, and a third `HFA` room.
    scale : float
        Every stay lasts this many times as long. With 0.85, journeys are 15% shorter.
    seed : int
        The same seed gives the same table.

    Returns
    -------
    pyarrow.Table
        One row a stay: `patient_id`, `zone`, `start`, `end` and the patient's `pathway`.

    Examples
    --------
    >>> from wayfold.envs.clinic import simulate_clinic
    >>> simulate_clinic(1)["zone"][:3].to_pylist()
    ['reception', 'corridor', 'waiting']
    """
    rng, rows = np.random.default_rng(seed), []
    shares = [share for share, _ in PATHWAYS.values()]
    for patient in range(patients):
        weeks, weekday = divmod(patient // PATIENTS_A_DAY, 5)
        hour = rng.triangular(OPENS, OPENS + 1, LAST_ARRIVAL)
        now = round(3600 * (24 * (7 * weeks + weekday) + hour))
        pathway = str(rng.choice(list(PATHWAYS), p=shares))
        crowding = 0.8 + 0.5 * np.exp(-(((hour - BUSIEST) / 2) ** 2))
        for zone, seconds in _journey(PATHWAYS[pathway][1], LAYOUTS[layout], crowding, rng):
            start, now = now, now + max(1, round(scale * seconds))
            rows.append((patient, zone, start, now, pathway))
    ids, zones, starts, ends, pathways = zip(*rows, strict=True)
    times = {"start": FIRST_DAY + np.array(starts), "end": FIRST_DAY + np.array(ends)}
    return pa.table({"patient_id": ids, "zone": zones, **times, "pathway": pathways})


def _journey(
    steps: tuple[str, ...],
    rooms: dict[str, tuple[str, ...]],
    crowding: float,
    rng: np.random.Generator,
) -> Iterator[tuple[str, float]]:
    """Yield the zone and the seconds of each of one patient's stays."""

    def walk() -> tuple[str, float]:
        return CORRIDOR, WALK_SECONDS * rng.lognormal(0, 0.3)

    def take(step: str) -> tuple[str, float]:
        room = str(rng.choice(rooms.get(step, (step,))))
        return room, 60 * STEP_MINUTES[step] * rng.lognormal(0, 0.35)

    yield take("reception")
    for step in steps:
        yield walk()
        wait = 60 * WAIT_MINUTES * crowding * rng.lognormal(0, 0.6)
        if rng.random() < FLICKER_PROBABILITY:
            share = rng.uniform(0.2, 0.8)
            yield from ((WAITING, share * wait), (CORRIDOR, rng.uniform(1, 6)))
            wait *= 1 - share
        yield from ((WAITING, wait), walk(), take(step))
    yield from (walk(), take("reception"))

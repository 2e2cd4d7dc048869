"""Leaving out some tags, and the fixes outside a period."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple, Self

from ..algorithms.cells import pattern_regex
from ..errors import WayfoldError
from ..progress import log
from .database import Connection, literal
from .settings import ReadSettings
from .time_zones import zone_named


class Selection(NamedTuple):
    """SQL that is true of the rows to leave out."""

    excluded: str
    outside_period: str

    @classmethod
    def of(cls, database: Connection, settings: ReadSettings) -> Self:
        """Also sets the database's clock to the time zone."""
        if settings.time_zone:
            database.execute(f"SET TimeZone = {literal(zone_named(settings.time_zone))}")
        since, before = (_milliseconds(database, settings, name) for name in ("since", "before"))
        if since is not None and before is not None and since >= before:
            raise WayfoldError(
                f"No time is both since {settings.since} and before {settings.before}. "
                "For one whole day, give --before the day after."
            )
        names = [name.strip().lower() for name in settings.exclude]
        tags = [f"lower(track) IN ({', '.join(map(literal, names))})"] if names else []
        patterns = [pattern_regex(name) for name in names if set(name) & set("*?[")]
        tags += [f"regexp_full_match(lower(track), {literal(it)})" for it in patterns]
        limits = ("<", since), (">=", before)
        times = [f"time {side} {limit}" for side, limit in limits if limit is not None]
        return cls(*(" OR ".join(tests) or "false" for tests in (tags, times)))


def tell_unmatched(names: Sequence[str], excluded: Collection[str]) -> None:
    """Also stops at a name that is both a tag, such as `cart?`, and a pattern for others."""
    tags, given = {tag.lower() for tag in excluded}, [name.strip().lower() for name in names]
    for name, plain in zip(names, given, strict=True):
        matched = set(filter(re.compile(pattern_regex(plain)).fullmatch, tags))
        if plain in tags and (others := matched.difference(given)):
            alone = re.sub(r"[*?]", r"[\g<0>]", name)
            raise WayfoldError(
                f"--exclude {name} is a tag, and also a pattern for others such as {min(others)}. "
                f"For that tag alone give '{alone}'. Give the others their own --exclude."
            )
        if plain not in tags and not matched:
            log.warning(f"--exclude {name} matches no id. Give each its own --exclude.")


def _milliseconds(database: Connection, settings: ReadSettings, flag: str) -> int | None:
    if (text := getattr(settings, flag)) is None:
        return None
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise WayfoldError(
            f"--{flag} cannot be {text}. Give a day or a time, such as 2024-03-04 or "
            "2024-03-04T08:00."
        ) from None
    if not (moment.tzinfo or settings.time_zone):
        raise WayfoldError(
            f"--{flag} {text} is on no stated clock. Add --time-zone, such as Europe/Helsinki."
        )
    return database.sql(f"SELECT epoch_ms('{moment.isoformat()}'::TIMESTAMPTZ)").fetchall()[0][0]

"""Parses the value of `--until`."""

import re
from datetime import datetime, timedelta

from panurge_models.errors import InputError

_DURATION_UNITS = {"s": "seconds", "m": "minutes", "min": "minutes", "h": "hours", "d": "days"}
_DURATION = re.compile(r"\+\s*(?P<amount>\d+(?:\.\d+)?)\s*(?P<unit>s|min|m|h|d)")
_TIME_OF_DAY = re.compile(r"(?P<hour>\d\d?)[:h](?P<minute>\d\d)")


def parse_until(text: str, now: datetime | None = None) -> datetime:
    """Return the future time that `text` gives, with this machine's time zone.

    A time of day means its next occurrence after `now`. `10h` is rejected: it could be a time of day or a duration.
    """
    now = now or datetime.now()
    text = text.strip()
    try:
        deadline = _parse_time(text, now).astimezone()
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"--until takes a time (10:00), a date and time (2030-01-31T10:00) or a duration (+8h, +90m), not {text}."
        ) from error
    if deadline <= now.astimezone():
        raise InputError(f"--until {text} has passed.")
    return deadline


def _parse_time(text: str, now: datetime) -> datetime:
    if duration := _DURATION.fullmatch(text):
        return now.astimezone() + timedelta(**{_DURATION_UNITS[duration["unit"]]: float(duration["amount"])})
    if time_of_day := _TIME_OF_DAY.fullmatch(text):
        today = now.replace(hour=int(time_of_day["hour"]), minute=int(time_of_day["minute"]), second=0, microsecond=0)
        return today if today > now else today + timedelta(days=1)
    if ":" not in text:  # `fromisoformat` would read a bare date as midnight
        raise ValueError(f"{text!r} has no time of day")
    return datetime.fromisoformat(text)

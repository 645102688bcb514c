from datetime import datetime

import pytest

from panurge.config.deadline import parse_until
from panurge_models.errors import InputError

NOW = datetime(2030, 1, 1, 18)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10:00", "2030-01-02 10:00"),
        (" 9h30", "2030-01-02 09:30"),
        ("23:59", "2030-01-01 23:59"),
        ("+90m", "2030-01-01 19:30"),
        ("2030-01-05 08:00", "2030-01-05 08:00"),
    ],
)
def test_deadline_is_the_next_matching_time(text, expected):
    assert parse_until(text, NOW) == datetime.fromisoformat(expected).astimezone()


@pytest.mark.parametrize("text", ["10h", "10", "", "24:30", "2030-01-05", "2020-01-01T10:00", "+0h", "+99999999999d"])
def test_ambiguous_or_past_deadline_is_rejected(text):
    with pytest.raises(InputError, match="--until"):
        parse_until(text, NOW)

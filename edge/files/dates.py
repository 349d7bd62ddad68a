"""Parse a table's column of dates. An ambiguous order of day and month is an error."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime

from edge.errors import EdgeError

_ISO_FORMATS = ("%Y %m %d", "%Y%m%d")
_MONTH_NAME_FORMATS = tuple(
    f"{day_and_month} {year}"
    for day_and_month in ("%d %b", "%d %B", "%b %d", "%B %d")
    for year in ("%Y", "%y")
)
_DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y")
_TIME_SUFFIX = re.compile(r"[T ]+\d{1,2}:\d\d.*")


def parse_dates(texts: Iterable[str], date_format: str | None = None) -> dict[str, date]:
    """Return the date of each distinct text. A time of day is dropped.

    `date_format` is a `strptime` format. Without it, one order must fit all of `texts`.
    """
    distinct_texts = list(dict.fromkeys(texts))
    if date_format:
        try:
            return {text: datetime.strptime(text, date_format).date() for text in distinct_texts}
        except (ValueError, re.error) as error:
            raise EdgeError(f"--date-format: {error}") from error
    day_first = {text: _parse_date(text, is_day_first=True) for text in distinct_texts}
    month_first = {text: _parse_date(text, is_day_first=False) for text in distinct_texts}
    interpretations = [
        {text: value for text, value in dates.items() if value}
        for dates in (day_first, month_first)
        if all(dates.values())
    ]
    if not interpretations:
        unreadable = [text for text in distinct_texts if not day_first[text]]
        text = next((text for text in unreadable if not month_first[text]), unreadable[0])
        raise EdgeError(
            f"the date {text!r} is invalid, or in another order than the rest; "
            "write dates as 2025-06-30, or give --date-format"
        )
    if interpretations[0] != interpretations[-1]:
        text = next(text for text in distinct_texts if day_first[text] != month_first[text])
        raise EdgeError(
            f"the date {text!r} could be {day_first[text]} or {month_first[text]}; "
            "write dates as 2025-06-30, or give --date-format, such as %d/%m/%Y"
        )
    return interpretations[0]


def _parse_date(text: str, is_day_first: bool) -> date | None:
    is_day_first |= bool(re.match(r"\d{1,2}\.", text))  # no locale writes month.day.year
    fields = " ".join(re.split(r"[\s/.,-]+", _TIME_SUFFIX.sub("", text))).strip()
    ordered_formats = _DAY_FIRST_FORMATS if is_day_first else _MONTH_FIRST_FORMATS
    for date_format in (*_ISO_FORMATS, *_MONTH_NAME_FORMATS, *ordered_formats):
        with suppress(ValueError):
            return datetime.strptime(fields, date_format).date()
    return None

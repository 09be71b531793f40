"""Dates in their usual spellings, as days since 1970. A time without a zone counts as UTC."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from lrsearch.zoo.tables.numbers import Mask, Numbers, matches

_DAY_AND_CLOCK = r"(?s)^(?P<day>.*?)(?:(?:T|,? +(?:at )?)(?P<clock>\d\d?:\d\d.*))?$"
_NOISE = r" ?(?:UTC|GMT)$|(?:UTC|GMT)([-+])|^(\d{8})\.0$"
"""The name of the zone, and the .0 of a date like 20241231 that was stored as a float."""
_MONTHS = "january february march april may june july august september october november december"
_MONTH = re.compile("|".join([*_MONTHS.split(), "sept", *(each[:3] for each in _MONTHS.split())]))
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+|(?<=\d)(st|nd|rd|th)\b")

# The formats below apply to a day after `_simplified`.
_UNAMBIGUOUS = (
    *("%Y %m %d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d %b %y", "%b %d %Y"),
    *("%b %d %y", "%Y %b %d", "%Y %m", "%m %Y", "%b %Y", "%Y %b", "%Ym%m", "%G w%V %u"),
)
_BY_ORDER = {True: ("%d %m %Y", "%d %m %y"), False: ("%m %d %Y", "%m %d %y")}
"""Keyed by whether the day comes first."""
_PLAUSIBLE = (-470 * 365, 330 * 365)
"""The years 1500 to 2300. Other values, such as 4512-07, are more likely codes."""


def read_dates(texts: Any) -> dict[bool, Numbers]:
    """The days with the day first (True) and with the month first. NaN where a text is no date."""
    texts = pc.replace_substring_regex(texts, _NOISE, r"\1\2")
    iso = np.where(matches(texts, r"^\d{4}"), _parse(texts.to_pandas(), ["ISO8601"]), np.nan)
    if not np.isnan(iso).any():
        return dict.fromkeys(_BY_ORDER, iso / 1e6 / 86_400)
    days, clocks = pc.extract_regex(texts, _DAY_AND_CLOCK).flatten()
    times = _times(clocks)
    return {
        order: np.where(np.isnan(iso), day + times, iso) / 1e6 / 86_400
        for order, day in _days(days).items()
    }


def look_like_dates(texts: Any) -> Mask:
    """Whether each text has a day in either order, whatever its time of day is."""
    if not (possible := matches(texts, r"\d{4}|\d\D+\d")).any():
        return possible
    days = pc.extract_regex(texts, _DAY_AND_CLOCK).field("day")
    either = np.fmin(*read_dates(days).values())
    return (_PLAUSIBLE[0] < either) & (either < _PLAUSIBLE[1])


def _days(texts: Any) -> dict[bool, Numbers]:
    coded = texts.dictionary_encode()
    distinct = pd.Series([_simplified(each) for each in coded.dictionary.to_pylist()], dtype=str)
    clear = _parse(distinct, _UNAMBIGUOUS)
    return {
        order: np.fmin(clear, _parse(distinct, formats))[np.asarray(coded.indices)]
        for order, formats in _BY_ORDER.items()
    }


def _simplified(day: str) -> str:
    """For example, "Monday, January 1st, 2024" becomes "jan 1 2024", and "2024Q2" "2024 4"."""
    day = _WEEKDAY_OR_ORDINAL.sub("", day.lower())
    if (quarter := re.search("q([1-4])", day)) and len(year := re.sub(r"q.|\W", "", day)) == 4:
        return f"{year} {3 * int(quarter[1]) - 2}"
    day, named = _MONTH.subn(lambda month: f" {month[0][:3]} ", day)
    day = day.replace(".", " ") if named else day.replace(". ", ".")
    day = re.sub(r"(w\d\d)$", r"\1 1", day)  # a week starts on its Monday
    return re.sub(r"[-/,\s年月日]+", " ", day).strip()


def _times(clocks: Any) -> Numbers:
    """Microseconds after midnight UTC; 0 for an empty text."""
    coded = clocks.dictionary_encode()
    distinct = coded.dictionary.to_pandas().replace("", "00:00").str.replace(",", ".")
    distinct = distinct.str.replace(r"(?i) ?([ap])\.?m\.?$", r" \1m", regex=True)
    formats = ["ISO8601", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p"]
    return _parse("1970-01-01 " + distinct, formats)[np.asarray(coded.indices)]


def _parse(texts: pd.Series, formats: Iterable[str]) -> Numbers:
    """Microseconds since 1970, by the first format that fits each text."""
    values = np.full(len(texts), np.nan)
    texts = texts.where(~texts.isin(["now", "today"]))  # pandas would take these for the present
    for each in formats:
        if (todo := np.isnan(values)).any():
            moments = pd.to_datetime(texts[todo], format=each, utc=True, errors="coerce")
            stamps = moments.dt.tz_localize(None).to_numpy("datetime64[us]")
            values[todo] = np.where(np.isnat(stamps), np.nan, stamps.view(np.int64))
    return values

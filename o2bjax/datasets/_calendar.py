"""Time zones, and the parts of a date that get a feature for each of their values."""

import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

DAY, _FARTHEST = 86_400.0, 9e9
UNITS = {"days": DAY, "minutes": 60.0}
_LEAST_CYCLES = 1.5  # Over fewer cycles than this, a season cannot be told from the trend.
_ROWS_A_LEVEL = 3  # With fewer rows than this for each value of a part, its coefficients would be noise.
# A column with two UTC offsets is matched against these zones, which cover the common daylight saving rules.
_SEASONAL = [f"America/{city}" for city in ("New_York", "Chicago", "Denver", "Los_Angeles")]
_SEASONAL += ["Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"]


class _CalendarPart(NamedTuple):
    """A date part with a period of `cycle` seconds. pandas calls it `attribute`, and counts its levels from `first`."""

    levels: Sequence[str]
    cycle: float
    attribute: str
    first: int = 0


PARTS = {
    "hour": _CalendarPart([f"{hour:02}" for hour in range(24)], DAY, "hour"),
    "weekday": _CalendarPart(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], 7 * DAY, "day_of_week"),
    "month": _CalendarPart("Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(), 365 * DAY, "month", 1),  # noqa: SIM905
}


def _times(seconds: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(np.floor(np.nan_to_num(seconds)).astype(np.int64).view("datetime64[s]"))


def offsets_in(zone: str | None, instants: np.ndarray) -> Any:
    """The zone's UTC offsets in seconds. Times are clipped, since placeholders in the year 9999 would overflow."""
    times = _times(np.clip(instants, -_FARTHEST, _FARTHEST))
    return times.tz_localize("UTC").tz_convert(zone).tz_localize(None).asi8 - times.asi8 if zone else 0


def zone_of(clock: np.ndarray, offsets: np.ndarray, dtype: Any) -> str:
    """A zone that has all these offsets, or else the commonest offset, or "" if there is none."""
    if not len(known := offsets[is_known := ~np.isnan(offsets)]):
        return ""
    zones = filter(None, [getattr(getattr(dtype, "tz", None), "key", None), *_SEASONAL * (len(set(known)) == 2)])
    commonest = datetime.timezone(datetime.timedelta(seconds=pd.Series(known).value_counts(sort=False).idxmax()))
    return next((zone for zone in zones if np.all(offsets_in(zone, clock[is_known] - known) == known)), str(commonest))


def instants_of(clock: np.ndarray, offsets: np.ndarray, zone: str | None, is_daily: bool) -> np.ndarray:
    """Seconds since 1970 in UTC. A time with no offset is in `zone`. With no zone, the clock is taken as it is."""
    usual = offsets_in(zone, clock - offsets_in(zone, clock))
    # Winter data gives a zone without daylight saving, which must not move a summer midnight to the day before.
    is_date = is_daily & (clock % DAY == 0) & (np.abs(offsets - usual) <= 3600)
    return clock - np.where(np.isnan(offsets) | is_date, usual, offsets) if zone else clock


def levels_of(seconds: np.ndarray, part: str) -> np.ndarray:
    """Each time's position among the part's levels, or -1 where it is missing."""
    return np.where(np.isnan(seconds), -1, getattr(_times(seconds), PARTS[part].attribute) - PARTS[part].first)


def supported_parts(seconds: np.ndarray, is_sample: bool) -> tuple[str, ...]:
    """The date parts whose effects can be estimated from these times, none of which may be missing.

    The first rows of a long file do not show its span, so such a sample gets every part that its precision allows.
    """
    is_time_of_day = seconds.min() >= 0 and seconds.max() < DAY
    # Monthly or yearly figures fall on any weekday, which then means nothing.
    usual_gap = np.median(gaps) if len(gaps := np.diff(np.unique(seconds))) else np.inf

    def is_supported(name: str, part: _CalendarPart) -> bool:
        if is_sample:
            return bool((seconds % DAY).any() if name == "hour" else not is_time_of_day)
        repeats = is_time_of_day or np.ptp(seconds) >= _LEAST_CYCLES * part.cycle
        count = len(np.unique(levels_of(seconds, name)))
        return bool(repeats and usual_gap < 2 * part.cycle and 1 < count <= len(seconds) / _ROWS_A_LEVEL)

    return tuple(name for name, part in PARTS.items() if is_supported(name, part))


def spelt_time(instant: float, unit: str | None, zone: str | None) -> str:
    """A date, a time of day, or both, in a column that is counted in `unit`."""
    date, clock = str(_times(np.round([instant]) + offsets_in(zone, np.array([instant])))[0]).split()
    is_clock = date == "1970-01-01" and unit == "minutes"  # A time without a date is stored on this day.
    return clock if is_clock else date if clock == "00:00:00" else f"{date} {clock}"

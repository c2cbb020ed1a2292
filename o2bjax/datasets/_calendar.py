"""The parts of a date that get a feature for each of their values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

DAY = 86_400.0
UNITS = {"days": DAY, "minutes": 60.0}
_LEAST_CYCLES = 1.5  # Over fewer cycles than this, a season cannot be told from the trend.
_ROWS_A_LEVEL = 3  # With fewer rows than this for each value of a part, its coefficients would be noise.


class _CalendarPart(NamedTuple):
    """A part that repeats every `cycle` seconds. pandas has it as `attribute`, and counts its levels from `first`."""

    levels: Sequence[str]
    cycle: float
    attribute: str
    first: int = 0


PARTS = {
    "hour": _CalendarPart([f"{hour:02}" for hour in range(24)], DAY, "hour"),
    "weekday": _CalendarPart(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], 7 * DAY, "day_of_week"),
    "month": _CalendarPart("Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(), 365 * DAY, "month", 1),  # noqa: SIM905
}


def levels_of(seconds: np.ndarray, part: str) -> np.ndarray:
    """Each time's position among the part's levels, or -1 where it is missing."""
    times = pd.DatetimeIndex(np.floor(np.nan_to_num(seconds)).astype(np.int64).view("datetime64[s]"))
    return np.where(np.isnan(seconds), -1, getattr(times, PARTS[part].attribute) - PARTS[part].first)


def supported_parts(seconds: np.ndarray, is_sample: bool) -> tuple[str, ...]:
    """The parts that these times, none of them missing, can teach something about.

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


def spelt_time(seconds: float, unit: str | None) -> str:
    """A date, a time of day, or both, in a column that is counted in `unit`."""
    date, clock = str(pd.Timestamp(round(seconds), unit="s")).split()
    if date == "1970-01-01" and unit == "minutes":  # A time without a date is stored on this day.
        return clock
    return date if clock == "00:00:00" else f"{date} {clock}"

"""Times as numbers: a date is days since 1970 in UTC, and a duration is days.

Whole days and the rest are converted apart, so every unit gives the same float for the same time.
"""

import datetime
from fractions import Fraction

import numpy as np

DATE, DURATION = "date", "duration"
TIME_TYPES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)

_TICKS_PER_DAY = {"D": 1, "h": 24, "m": 1440, "s": 86_400} | {
    unit: 86_400 * 1000**power for power, unit in enumerate(["ms", "us", "ns", "ps"], start=1)
}
_EPOCH = datetime.datetime(1970, 1, 1)


def kind_of(dtype: np.dtype) -> str:
    return DATE if dtype.kind == "M" else DURATION


def has_length_in_days(dtype: np.dtype) -> bool:
    """A duration in months, in years or without a unit has none."""
    return dtype.kind == "M" or np.datetime_data(dtype)[0] not in ("Y", "M", "generic")


def days(times: np.ndarray) -> np.ndarray:
    """datetime64 or timedelta64 as float64. NaT gives NaN."""
    ticks, per_day = _ticks(times)
    whole, rest = np.divmod(abs(ticks), per_day)
    return np.where(np.isnat(times), np.nan, np.copysign(whole + rest / per_day, ticks))


def exact_days(time: datetime.date | datetime.timedelta | np.generic) -> tuple[str, Fraction]:
    """The kind and the value of one time, which is not NaT."""
    if isinstance(time, np.generic):
        ticks, per_day = _ticks(np.asarray(time))
        return kind_of(time.dtype), Fraction(int(ticks), per_day)
    if isinstance(time, datetime.timedelta):
        kind, span = DURATION, time
    elif isinstance(time, datetime.datetime):
        kind, span = DATE, time - (_EPOCH.replace(tzinfo=datetime.UTC) if time.tzinfo else _EPOCH)
    else:
        kind, span = DATE, time - _EPOCH.date()
    rest = (span.seconds * 10**6 + span.microseconds) * 1000 + getattr(span, "nanoseconds", 0)
    return kind, span.days + Fraction(rest, _TICKS_PER_DAY["ns"])


def rounded(exact: Fraction) -> float:
    """The float that `days` gives."""
    whole, rest = divmod(abs(exact), 1)
    return (whole + float(rest)) * (-1 if exact < 0 else 1)


def _ticks(times: np.ndarray) -> tuple[np.ndarray, int]:
    unit = np.datetime_data(times.dtype)[0]
    if unit not in _TICKS_PER_DAY:
        unit = "ps" if unit in ("fs", "as") else "D"
    plain = times.astype(f"{times.dtype.kind}8[{unit}]", copy=False)
    return plain.view(np.int64), _TICKS_PER_DAY[unit]

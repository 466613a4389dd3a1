"""Times as numbers: a date is days since 1970 in UTC, and a duration is days.

Whole days and the rest are converted apart, so every unit gives the same float for the same time.
"""

import datetime

import numpy as np

DATE, DURATION = "date", "duration"
TIME_TYPES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)

_TICKS_PER_DAY = {"D": 1, "h": 24, "m": 1440, "s": 86_400} | {
    unit: 86_400 * 1000**power for power, unit in enumerate(["ms", "us", "ns", "ps"], start=1)
}


def kind_of(dtype: np.dtype) -> str:
    return DATE if dtype.kind == "M" else DURATION


def has_length_in_days(dtype: np.dtype) -> bool:
    """A duration in months, in years or without a unit has none."""
    return dtype.kind == "M" or np.datetime_data(dtype)[0] not in ("Y", "M", "generic")


def days(times: np.ndarray) -> np.ndarray:
    """Converts datetime64 or timedelta64 to float64. NaT gives NaN."""
    unit = np.datetime_data(times.dtype)[0]
    if unit not in _TICKS_PER_DAY:
        unit = "ps" if unit in ("fs", "as") else "D"
    ticks = times.astype(f"{times.dtype.kind}8[{unit}]", copy=False).view(np.int64)
    whole, rest = np.divmod(abs(ticks), per_day := _TICKS_PER_DAY[unit])
    return np.where(np.isnat(times), np.nan, np.copysign(whole + rest / per_day, ticks))


def as_numpy(time: datetime.date | datetime.timedelta | np.generic) -> np.ndarray:
    """One of `TIME_TYPES` as a NumPy array with no axes, in UTC."""
    if hasattr(time, "to_numpy"):  # pandas' types, which may have nanoseconds
        time = time.to_numpy()
    if isinstance(time, np.generic):
        return np.asarray(time)
    if isinstance(time, datetime.datetime) and time.tzinfo:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.asarray(time, "m8[us]" if isinstance(time, datetime.timedelta) else "M8[us]")

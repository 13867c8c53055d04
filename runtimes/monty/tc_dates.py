"""Durations from floats, and the ISO 8601 forms that Monty does not read."""

import datetime

UNITS = {
    "days": 86_400_000_000,
    "seconds": 1_000_000,
    "microseconds": 1,
    "milliseconds": 1000,
    "minutes": 60_000_000,
    "hours": 3_600_000_000,
    "weeks": 604_800_000_000,
}


def duration(*args, **kwargs):
    """`timedelta`."""
    if not [value for value in (*args, *kwargs.values()) if isinstance(value, float)]:
        return datetime.timedelta(*args, **kwargs)
    datetime.timedelta(*[0 for _ in args], **{name: 0 for name in kwargs})  # noqa: C420
    total, left = 0, 0.0
    for name, value in (*zip(UNITS, args), *kwargs.items()):  # noqa: B905
        if not isinstance(value, (int, float)):
            raise TypeError(f"unsupported type for timedelta {name} component")
        part = (value - int(value)) * UNITS[name]
        total += int(value) * UNITS[name] + int(part)
        left += part - int(part)
    odd = total % 2
    days, rest = divmod(total + round(left + odd) - odd, UNITS["days"])
    return datetime.timedelta(days, *divmod(rest, UNITS["seconds"]))


def _week(text):
    """The date of `2025-W01-2` or `2025W012`, and the text after it."""
    dash = "-" if text[4] == "-" else ""
    at = 5 + len(dash)
    year, week, rest = text[:4], text[at : at + 2], text[at + 2 :]
    day = "1"
    if rest.startswith(dash) and rest[len(dash) : len(dash) + 1].isdigit():
        day, rest = rest[len(dash)], rest[len(dash) + 1 :]
    if not (year + week).isdigit():
        return None, rest
    fourth = datetime.date(int(year), 1, 4)
    date = fourth + datetime.timedelta(7 * int(week) + int(day) - 8 - fourth.weekday())
    return date.isoformat() if date.strftime("%V%u") == week + day else None, rest


def _clock(text):
    digits, dot, fraction = text.replace(",", ".").partition(".")
    if digits.isdigit() and len(digits) in (2, 4, 6):
        digits = f"{digits[:2]}:{digits[2:4] or '00'}" + (f":{digits[4:]}" if digits[4:] else "")
    return digits + dot + fraction


def iso(text):
    """The argument of `fromisoformat`, as a calendar date with its dashes and colons."""
    if not isinstance(text, str) or (len(text) == 10 and text[7] == "-") or len(text) < 7:
        return text
    if "W" in text[4:6]:
        date, rest = _week(text)
    elif len(text) >= 8 and text[:8].isdigit():
        date, rest = f"{text[:4]}-{text[4:6]}-{text[6:8]}", text[8:]
    else:
        date, rest = text[:10], text[10:]
    if date is None:
        return text
    for sign in "Z+-":
        clock, found, offset = rest[1:].partition(sign)
        if found:
            break
    return date + rest[:1] + _clock(clock) + found + _clock(offset)

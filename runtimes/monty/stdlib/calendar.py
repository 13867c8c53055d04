"""The names and lengths of months and days."""

from datetime import date as _date

month_name = ["", *[_date(2001, month, 1).strftime("%B") for month in range(1, 13)]]
month_abbr = [name[:3] for name in month_name]
day_name = [_date(2001, 1, day).strftime("%A") for day in range(1, 8)]
day_abbr = [name[:3] for name in day_name]


def isleap(year):
    return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)


def weekday(year, month, day):
    return _date(year, month, day).weekday()


def monthrange(year, month):
    first = weekday(year, month, 1)
    if month == 2:
        return first, 29 if isleap(year) else 28
    return first, 30 if month in (4, 6, 9, 11) else 31

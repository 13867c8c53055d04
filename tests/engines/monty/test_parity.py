"""What is rewritten or shimmed prints what CPython prints."""

import asyncio
import contextlib
import io
import warnings
from pathlib import Path

import pytest

CORPUS = Path(__file__).parents[2] / "corpus"
UNSUPPORTED = {"class_ordering", "class_property", "decorator_retry", "enum_status"}

SCRIPTS = {
    "named tuples in json": """
import json
from collections import namedtuple
from json import dumps
P = namedtuple("P", "a b")
print(json.dumps([P(1, P(2, 3))], default=str), dumps({"p": P(1, 2)}, indent=1))
print(json.dumps({1}, default=lambda value: P(1, 2)))
""",
    "durations from floats": """
import datetime
from datetime import timedelta
for n in (1.5, -0.1, 2, 1e-6, 0.5, 2.5, 12345.678901):
    print(timedelta(n), timedelta(hours=n, weeks=1), datetime.timedelta(microseconds=n))
""",
    "iso forms": """
from datetime import date, datetime
for text in ("20250101", "2025-W01-2", "2025W012", "2020-W53", "2025-W53", "20251301"):
    try: print(date.fromisoformat(text))
    except ValueError: print("bad")
for text in ("20250101", "20250101T101112Z", "2025-01-01T1011+0530", "2025-01-01 10:11:12,5-03"):
    print(datetime.fromisoformat(text))
print(*map(date.fromisoformat, ["20250101"]), datetime.fromisoformat("2025-01-01T10:11:12.5+01:00"))
""",
    "stored iterators": """
for it in (reversed([1, 2, 3]), zip("abc", "def"), enumerate("abc")):
    print(next(it), list(it), next(it, None))
print([*zip([1], [2])], dict(enumerate("a")))
""",
    "strict zip": """
import time
for sizes in ([1, 1], [1, 2], [2, 1], [1, 1, 2]):
    try: print(list(zip(map(str, range(sizes[0])), *map(range, sizes[1:]), strict=True)))
    except ValueError as error: print(error)
""",
    "exception classes": """
class Bad(ValueError):
    def __init__(self, row):
        super().__init__(f"row {row}")
        self.row = row
class Worse(Bad): pass
class Bare(Exception):
    def __init__(self, code): self.code = code
for error in (Bad(1), Worse(2), Bare(404), KeyError("k"), OSError(), ValueError(1, 2), KeyError(5)):
    try:
        try:
            raise error from TypeError("why")
        except Worse as e:
            print("worse", e.row, repr(e.__cause__))
            raise
    except (LookupError,
            ValueError) as e:
        print(type(e).__name__, e, repr(e), e.args, isinstance(e, ValueError))
    except Exception as e: print("other", type(e).__name__, e)
try: raise ConnectionError("down")
except IOError as e: print(repr(e))
""",
    "own errors that sound like gaps": """
for kind in (NotImplementedError, RuntimeError):
    try: raise kind("not yet implemented")
    except Exception as e: print(e)
try: [].nope()
except AttributeError as e: print(e)
try: import numpy_is_not_here
except ImportError as e: print(e)
""",
    "context managers": """
from contextlib import suppress
class Mine(Exception): pass
class Quiet:
    def __enter__(self): return 1
    def __exit__(self, kind, error, tb):
        print(kind.__name__, error)
        return True
with Quiet() as one, suppress(KeyError):
    raise Mine(one)
with suppress(Exception): raise Mine()
""",
    "generators that stop early": """
def see(x):
    print("saw", x)
    return x
print(any(see(x) for x in [0, 1, 2]), all(see(x) for row in [[1], [0, 3]] for x in row))
print(next((x for x in [1, 2, 3] if see(x) > 1), None), any(any(y for y in x) for x in [[0], [1]]))
print(any(x["a"] for x in [{"a": 1}, {}]), next(enumerate("ab")), next((x for x in []), "none"))
""",
    "del": """
xs, d = [1, 2, 3, 4, 5], {"a": {"b": 1}, (1, 2): 3}
del xs[0], d["a"]["b"]
del xs[1:3]
del d[(1, 2)]
try: del xs[9]
except IndexError as e: print(e, xs, d)
""",
    "methods as values": """
d = {"x": 3, "y": 9}
print(max(d, key=d.get), sorted("bA", key=str.lower), list(map(str.strip, [" a"])))
print(list(filter(str.isdigit, "a1")), hasattr(d, "items"), hasattr([], "items"), callable(len))
print("abc".translate(str.maketrans("ab", "xy", "c")), object() == object())
""",
    "keys that read the clock": """
from datetime import datetime, UTC
days = [datetime(2020, 1, day, tzinfo=UTC) for day in (2, 1, 3)]
def age(day): return (datetime.now(UTC) - day).days
print([d.day for d in sorted(days, key=age, reverse=True)], min(days, key=age).day)
print(max([], key=age, default=None), tuple(days[0].isocalendar()))
""",
    "re": r"""
import re
from re import sub, compile as c
print(re.findall(r"\d+$", "a1\n"), re.findall(r"[$]\$$", "$$\n"), re.findall("a$", "a\na\n", re.M))
print(sub(r"(?P<a>a)(x)?", r"\g<a>\2\n\\", "ba").encode(), c("a").subn(lambda m: "é", "aéa", 1))
print(re.split(",", "a,b,c", maxsplit=1), next(re.finditer("a", "ba")).span())
print(re.findall("a b", "ab", re.VERBOSE), isinstance(c("a"), re.Pattern))
""",
    "labels in f-strings": """
import json
x = 1.5
print(f"{json.loads('[1]')=} {x = :.2f} {x=!s} {any(y for y in [1]) = }")
""",
    "asyncio": """
import asyncio
class Count:
    def __init__(self): self.n = 0
    def __aiter__(self): return self
    async def __anext__(self):
        self.n += 1
        if self.n > 2: raise StopAsyncIteration
        return self.n
class Mine(Exception): pass
async def bad(): raise Mine("m")
async def main():
    lock, event, order = asyncio.Lock(), asyncio.Event(), []
    async def work(n):
        await event.wait()
        async with lock:
            order.append(n)
            await asyncio.sleep(0)
            order.append(n)
    async with asyncio.TaskGroup() as group:
        for n in range(2): group.create_task(work(n))
        event.set()
    print(order, [n async for n in Count()], await asyncio.gather(bad(), return_exceptions=True))
    task = asyncio.create_task(bad())
    await asyncio.wait([task])
    print(repr(task.exception()))
    try: await asyncio.wait_for(asyncio.sleep(5), 0.001)
    except asyncio.TimeoutError: print("late")
asyncio.run(main())
""",
    "stand-in modules": """
import calendar, heapq, operator, string, sys, uuid
from dataclasses import (dataclass,
                         replace)
@dataclass
class P:
    x: int
print([int(n) for n in calendar.monthrange(2024, 2)], calendar.day_abbr[6], string.punctuation)
print(heapq.nlargest(2, [P(1), P(3), P(2)], key=operator.attrgetter("x")), replace(P(1), x=2))
print(uuid.uuid4().version, repr(uuid.uuid5(uuid.NAMESPACE_URL, "a")))
import csv, datetime
csv.writer(sys.stdout).writerow([1, "a,b"])
print(datetime.datetime.utcfromtimestamp(60), datetime.datetime.utcnow().tzinfo)
sys.stdout.write("end")
""",
    "builtins under other values": """
type = list = len = isinstance = Exception = "é"
try: {}["a"]
except KeyError: print(type, len)
""",
}


def on_cpython(code):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
        exec(code, {"__name__": "__main__"})
    return printed.getvalue()


@pytest.mark.parametrize("name", SCRIPTS)
async def test_a_rewritten_script_prints_what_cpython_prints(monty, name):
    ran = await monty(SCRIPTS[name])
    assert (ran.failure, ran.warned) == (None, [])
    assert ran.host.stdout == await asyncio.to_thread(on_cpython, SCRIPTS[name])


@pytest.mark.parametrize("path", sorted(CORPUS.glob("*.py")), ids=lambda path: path.stem)
async def test_the_corpus_simply_works_but_for_the_listed_scripts(monty, path):
    ran = await monty(path.read_text("utf-8"))
    if path.stem in UNSUPPORTED:
        assert ran.failure.kind == "unsupported"
        return
    assert (ran.failure, ran.warned) == (None, [])
    printed, expected = ran.host.stdout, path.with_suffix(".out").read_text("utf-8")
    if path.stem == "set_of_ids":
        printed, expected = sorted(printed), sorted(expected)
    assert printed == expected

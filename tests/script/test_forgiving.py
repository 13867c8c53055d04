"""Forgiving rewrites only what a result can reach, so that other code costs what it did."""

import re
from pathlib import Path

import pytest

from toolcell.script import prepare

CORPUS = sorted((Path(__file__).parents[1] / "corpus").glob("*.py"))
ROWS = """from dataclasses import dataclass
from collections import namedtuple
from datetime import date
import math
@dataclass
class Row:
    id: int
    def twice(self):
        return self.id * 2
Pair = namedtuple("Pair", "id n")
rows = mcp.shop.list_rows()["items"]
"""


def rewritten(code):
    return re.findall(r", '(\w+)'\)\.", prepare(ROWS + code, forgive=True).code)


@pytest.mark.parametrize(
    "code",
    [
        "own = [Row(r['id']) for r in rows]\nsum(r.id for r in own)",
        "own = []\nfor r in rows:\n    own.append(Row(id=r['id']))\nfor r in own:\n    r.id",
        "by = {r['id']: Pair(r['id'], 1) for r in rows}\nby[1].n",
        "[(date.today() - date.fromisoformat(r['due'])).days for r in rows]",
        "def day(r):\n    return date.fromisoformat(r['due'])\n[day(r).year for r in rows]",
        "def f(r, own):\n    return r['id'] + own.id\nf(rows[0], Row(1))",
        "sorted([Row(1)], key=lambda own: rows[own.id]['id'])[0].id",
        "[math.pi * r['id'] for r in rows if r.get('id')]",
        "shop = mcp.shop\npaginate(shop.list_rows)",
        "try:\n    add(1, 2)\nexcept ToolError as error:\n    error.retry_after",
        "rows[0].id = 1\nrows[0].id += 1\ndel rows[0].id\nrows[0].id, n = 1, 2",
    ],
)
def test_a_read_that_no_result_reaches_is_left_alone(code):
    assert rewritten(code) == []


def test_one_name_is_told_apart_in_two_loops():
    assert rewritten("own = [Row(r.number) for r in rows]\n[r.id for r in own]") == ["number"]


@pytest.mark.parametrize("path", CORPUS, ids=lambda path: path.stem)
def test_a_correct_script_is_unchanged(path):
    text = path.read_text()
    assert prepare(text, forgive=True) == prepare(text)


def test_a_name_in_an_annotation_or_a_string_is_not_imported():
    code = "def f(day: date) -> Decimal:\n    return echo(time='math.pi')\nf(1)"
    assert prepare(code, forgive=True).unbound == ()

import json

import pytest

from tests.catalog.build import INT, STR, record, tool
from toolcell.catalog.paging import (
    PagingError,
    ResultInfo,
    inspect_result,
    split_options,
    split_page,
)
from toolcell.catalog.paging_parameters import split_query

ROWS = [{"id": f"r{n}"} for n in range(7)]
CURSOR = tool({"cursor": STR, "status": STR})


def read_all(paged, serve, **keywords):
    """What the guest and the broker do between them. Gives the items and each page's info."""
    items, surveys = [], []
    while keywords is not None:
        assert len(surveys) < 10
        kwargs, options = split_options(paged, keywords)
        arguments = paged.arguments([], kwargs)
        result = json.dumps(serve(arguments)).encode()
        surveys.append(inspect_result(paged, arguments, result))
        page, keywords = json.loads(split_page(paged, arguments, result, options))
        items += page
    return items, surveys


def window(at):
    """Three rows from `at`, and where the next three start, or None."""
    return ROWS[at : at + 3], at + 3 if at + 3 < len(ROWS) else None


@pytest.mark.parametrize(
    ("parameter", "wrap"),
    [
        ("cursor", lambda rows, n: {"orders": rows, "next_cursor": n}),
        ("cursor", lambda rows, n: {"items": rows, "tags": [1], "nextCursor": n and int(n)}),
        ("pageToken", lambda rows, n: {"files": rows} | ({"nextPageToken": n} if n else {})),
        ("NextToken", lambda rows, n: {"Items": rows, "NextToken": n}),
        ("start_cursor", lambda rows, n: {"results": rows, "has_more": bool(n), "next_cursor": n}),
        ("cursor", lambda rows, n: {"data": rows, "meta": {"next_cursor": n}, "errors": []}),
        ("cursor", lambda rows, n: {"m": rows, "response_metadata": {"next_cursor": n or ""}}),
        ("cursor", lambda rows, n: {"entries": rows, "cursor": n or "6", "has_more": bool(n)}),
        ("after", lambda rows, n: {"results": rows, "paging": n and {"next": {"after": n}}}),
        ("cursor", lambda rows, n: {"results": rows, "next": n and f"/rows?x=1&cursor={n}"}),
        (
            "after",
            lambda rows, n: {
                "data": {
                    "issues": {
                        "nodes": rows,
                        "pageInfo": {"hasNextPage": bool(n), "endCursor": n or "end"},
                    }
                }
            },
        ),
    ],
)
def test_cursors(parameter, wrap):
    def serve(arguments):
        assert arguments["status"] == "open"
        rows, following = window(int(arguments.get(parameter, 0)))
        return wrap(rows, following and str(following))

    items, surveys = read_all(tool({parameter: STR, "status": STR}), serve, status="open")
    assert items == ROWS
    assert [(s.rows, s.is_page, s.following) for s in surveys] == [
        (3, True, {parameter: "3"}),
        (3, True, {parameter: "6"}),
        (1, True, None),
    ]


@pytest.mark.parametrize(
    ("parameter", "first", "says", "wrap"),
    [
        ("page", 1, True, lambda rows, n: {"rows": rows, "total_pages": 3}),
        ("page", 0, True, lambda rows, n: {"content": rows, "totalPages": 3}),
        ("page", 1, True, lambda rows, n: {"rows": rows, "total_count": 7}),
        ("page", 1, True, lambda rows, n: {"rows": rows, "next_page": n and n // 3 + 1}),
        ("pageNumber", 1, True, lambda rows, n: {"rows": rows, "hasMore": bool(n)}),
        ("page", 1, True, lambda rows, n: {"rows": rows, "next": n and f"?page={n // 3 + 1}"}),
        ("page", 1, False, lambda rows, n: rows),
        ("offset", None, True, lambda rows, n: {"rows": rows, "pagination": {"total": 7}}),
        ("startAt", None, True, lambda rows, n: {"values": rows, "isLast": not n}),
        ("offset", None, True, lambda rows, n: {"rows": rows, "next_offset": n}),
        ("offset", None, False, lambda rows, n: {"rows": rows, "total": len(rows)}),
        ("skip", None, False, lambda rows, n: rows),
    ],
)
def test_numbers_and_offsets_even_where_the_server_caps_the_size(parameter, first, says, wrap):
    def serve(arguments):
        at = arguments.get(parameter, first or 0)
        return wrap(*window(at if first is None else (at - first) * 3))

    paged = tool({parameter: INT | {"default": first}, "limit": INT})
    items, surveys = read_all(paged, serve, limit=100)
    assert items == ROWS
    assert [len(surveys), surveys[0].more, surveys[-1].more] == [3, says, False]


def test_has_more_with_the_last_id():
    def serve(arguments):
        rows, following = window(int(arguments.get("starting_after", "r-1")[1:]) + 1)
        return {"data": rows, "has_more": bool(following)}

    assert read_all(tool({"starting_after": STR}), serve)[0] == ROWS


def test_a_cursor_inside_an_object_parameter():
    def serve(arguments):
        assert arguments["params"]["q"] == "a"
        rows, following = window(arguments["params"].get("cursor", 0))
        return {"rows": rows, "next_cursor": following}

    paged = tool({"params": record({"q": STR, "cursor": INT})})
    assert read_all(paged, serve, params={"q": "a"})[0] == ROWS


def test_overrides_and_max_pages():
    def serve(arguments):
        rows, following = window(arguments.get("from", 0))
        return {"out": {"a": [0], "b": rows}, "nav": {"then": following}}

    options = {"items_key": "out.b", "next_key": "nav.then", "cursor_param": "from_"}
    assert read_all(tool({"from": INT}), serve, **options)[0] == ROWS
    assert read_all(tool({"from": INT}), serve, **options, max_pages=2)[0] == ROWS[:6]
    assert split_options(tool({"max_pages": INT}), {"max_pages": 1}) == ({"max_pages": 1}, {})


@pytest.mark.parametrize("empty", [{"items": []}, {"items": None}, {}])
def test_an_empty_page_with_a_cursor_is_not_the_end(empty):
    pages = {None: empty | {"next_cursor": "a"}, "a": {"items": [1]}}
    assert read_all(CURSOR, lambda arguments: pages[arguments.get("cursor")])[0] == [1]


@pytest.mark.parametrize(
    ("paged", "page", "options", "problem"),
    [
        (CURSOR, {"items": [1], "next_cursor": "a"}, {}, "same cursor twice"),
        (tool({"page": INT}), [1, 2], {}, "same page twice"),
        (CURSOR, {"items": [1], "has_more": True}, {}, "not how to get it"),
        (tool({"start": STR}), {"items": [1], "next_cursor": "a"}, {}, "not how to get it"),
        (tool({"offset": INT}), {"items": [], "has_more": True}, {}, "not how to get it"),
        (CURSOR, {"a": [1], "b": [2]}, {}, "items_key='a' or 'b'"),
        (CURSOR, {"error": "busy"}, {}, "no list"),
        (CURSOR, "prose", {}, "no list"),
        (CURSOR, {"items": [1]}, {"items_key": "itms"}, "no list at 'itms'"),
        (CURSOR, {"items": [1], "next_cursor": "a"}, {"next_key": "nxt"}, "no key 'nxt'"),
        (CURSOR, [1], {"cursor_param": "nope"}, "no parameter 'nope'"),
        (CURSOR, [1], {"items_key": 3}, "must be a name"),
        (CURSOR, [1], {"max_pages": 0}, "whole number"),
        (CURSOR, [1], {"_page_before": "forged"}, "cannot read"),
    ],
)
def test_paging_fails_rather_than_ends_early(paged, page, options, problem):
    with pytest.raises(PagingError, match=problem):
        read_all(paged, lambda _: page, **options)


def test_numbers_stay_byte_exact():
    items = b'[1234567890123456789012345, 0.10000000000000000001, 1.50, 1e999, "\\u00e9"]'
    page = b'{"items": %b, "next_cursor": 9223372036854775809}' % items
    turned = split_page(tool({"cursor": INT}), {}, page, {})
    assert turned == b'[%b,{"cursor":9223372036854775809}]' % items


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (b'"[1,2]"', ResultInfo()),
        (b'{"a":1}', ResultInfo()),
        (b" [1, [2, 3]]", ResultInfo(2)),
        (b'{"a":[1],"b":[1,2,3],"c":{"d":[1,2,3,4]}}', ResultInfo(3)),
        (b'{"a":[1],"has_more":true}', ResultInfo(1, True, None, True)),
        (b'{"a":[1],"next":"Tuesday"}', ResultInfo(1)),
        (b"[" + b"0," * 99_999 + b"0]", ResultInfo(100_000)),
        (b"[" + b'0,",",' * 50_000 + b"[1,2]]", ResultInfo(100_001)),
        (b"[1,2," + b"[" * 100_000 + b"]" * 100_001, ResultInfo(3)),
    ],
    ids=lambda _: "",
)
def test_rows(result, expected):
    assert inspect_result(tool(), {}, result) == expected


@pytest.mark.parametrize(
    "result",
    [
        {"issues": ROWS, "totalCount": 25},
        {"issues": ROWS, "total": 25},
        {"issues": ROWS, "total_issues": "25"},
        {"issues": ROWS, "total": 25, "startAt": 0, "maxResults": 7},
        {"data": ROWS, "meta": {"total_results": 25}},
        {"count": 25, "results": ROWS},
        {"totalSize": 25, "done": False, "records": ROWS},
        {"took": 1, "hits": {"total": {"value": 25}, "hits": ROWS}},
        {"data": {"issues": {"nodes": ROWS, "totalCount": 25}}},
        {"value": ROWS, "@odata.nextLink": "https://example.com/more"},
        {"items": ROWS, "incomplete_results": True},
        {"content": "The start", "truncated": True},
        {"messages": ROWS, "totalCount": 25},
        {"issues": ROWS, "total": 25, "returned": 7, "jql": "a"},
        {"products": [{"price": 2}], "total": 25, "skip": 0, "limit": 1},
        {"users": [{"account": "a"}], "total": 25},
        {"rows": [{"id": n} for n in range(5)], "total": 10},
        {"rows": ROWS, "links": {"next": "/rows?page=2"}},
        {"rows": ROWS, "page": 1, "total_pages": 4},
        [ROWS, {"nextCursor": "a"}],
    ],
    ids=lambda result: ",".join(map(str, result))[:40],
)
def test_a_result_that_shows_it_is_incomplete(result):
    assert inspect_result(tool({"query": STR}), {}, json.dumps(result).encode()).more


@pytest.mark.parametrize(
    "result",
    [
        {"issues": ROWS, "totalCount": 7},
        {"issues": [], "totalCount": 25},
        {"id": "o1", "items": ROWS, "total": 25},
        {"order": {"id": "o1", "items": ROWS, "total": 25}},
        {"items": ROWS, "total": 25, "currency": "EUR"},
        {"items": ROWS, "total": 25.0},
        {"items": [{"sku": "a", "price": 25}], "total": 25},
        {"items": [{"sku": "a", "quantity": 5}], "total_items": 5},
        {"items": [{"sku": "a"}], "total": 25},
        {"groups": [{"label": "a", "n": 10}, {"label": "b", "n": 15}], "total": 25},
        {"authors": ["a"], "pages": 300, "next": "/book?id=2"},
        {"values": [10, 15], "total": 25},
        {"open": ROWS, "closed": ROWS, "total_count": 14},
        {"columns": ["a", "b"], "total_rows": 1000},
        {"name": "a", "tags": ["x"], "total_count": 25},
        {"content": "All of it", "truncated": False},
        {"name": "a", "more": True},
    ],
    ids=lambda result: ",".join(result),
)
def test_a_whole_result_with_a_total(result):
    assert not inspect_result(tool({"query": STR}), {}, json.dumps(result).encode()).more


@pytest.mark.parametrize(
    ("parameters", "wrap"),
    [
        ({"startingAfter": STR}, lambda rows: rows),
        ({"starting_after": STR | {"description": "After this one, sorted by date"}}, list),
        ({"after_id": STR, "limit": INT}, lambda rows: {"data": rows}),
        ({"after": STR | {"description": "Get users after this user ID"}}, lambda rows: rows),
    ],
)
def test_the_last_id_where_a_page_says_nothing(parameters, wrap):
    def serve(arguments):
        return wrap(window(int(next(iter(arguments.values()), "r-1")[1:]) + 1)[0])

    assert read_all(tool(parameters), serve)[0] == ROWS


def test_an_after_that_may_be_a_date_is_not_given_an_id():
    paged = tool({"after": STR, "limit": INT})
    assert read_all(paged, lambda _: ROWS, limit=7)[0] == ROWS
    assert inspect_result(paged, {"limit": 7}, json.dumps(ROWS).encode(), wants_all=True).more


@pytest.mark.parametrize(
    ("offset", "wrap"),
    [
        (STR, lambda rows: rows),
        (STR, lambda rows: {"rows": rows, "total": 7}),
        (STR, lambda rows: {"rows": rows}),
        (STR | {"description": "The previous offset plus the size"}, lambda rows: {"rows": rows}),
        (STR | {"default": "0"}, lambda rows: {"rows": rows}),
        (STR | {"description": "How many to skip"}, lambda rows: {"rows": rows}),
    ],
)
def test_an_offset_in_text_can_still_be_a_count(offset, wrap):
    def serve(arguments):
        return wrap(window(int(arguments.get("offset", 0)))[0])

    assert read_all(tool({"offset": offset}), serve)[0] == ROWS


def test_an_offset_inside_next_page_is_a_cursor():
    def serve(arguments):
        rows, following = window(int(arguments.get("offset", "t0")[1:]))
        return {"data": rows, "next_page": following and {"offset": f"t{following}"}}

    assert read_all(tool({"offset": STR}), serve)[0] == ROWS


@pytest.mark.parametrize("blocks", [lambda r: [r], lambda r: r, lambda r: [{"items": r}]])
def test_a_cursor_in_a_block_after_the_rows(blocks):
    def serve(arguments):
        rows, following = window(int(arguments.get("cursor", 0)))
        return [*blocks(rows), {"nextCursor": following and str(following)}]

    assert read_all(CURSOR, serve)[0] == ROWS


@pytest.mark.parametrize(
    "meta",
    [{"com.example.nextCursor": "a"}, {"x-next-cursor": "a"}, {"example": {"nextCursor": "a"}}],
)
def test_spellings_of_a_cursor_in_meta(meta):
    assert split_page(CURSOR, {}, b"[1]", {}, json.dumps(meta).encode()) == b'[[1],{"cursor":"a"}]'


@pytest.mark.parametrize("meta", [b'{"more": false}', b'{"pages": 1}', b'{"next": null}'])
def test_meta_never_ends_the_reading(meta):
    assert json.loads(split_page(tool({"page": INT}), {}, b"[1]", {}, meta))[1]["page"] == 2


@pytest.mark.parametrize(
    ("paged", "warned"),
    [
        (tool({"since_id": STR}), True),
        (tool({"after": STR}), True),
        (tool({"starting_after": STR}, rules='write = ["*"]'), True),
        (tool({"start_after": STR | {"format": "date"}}), False),
        (tool({"before": STR | {"description": "An ISO date"}}), False),
        (CURSOR, False),
    ],
)
def test_a_bare_list_that_paginate_cannot_continue(paged, warned):
    result = json.dumps(ROWS).encode()
    assert json.loads(split_page(paged, {}, result, {})) == [ROWS, None]
    assert inspect_result(paged, {}, result, wants_all=True).more == warned


def test_a_total_of_something_else_in_meta_counts_no_rows():
    assert not inspect_result(tool({"offset": INT}), {}, b"[1]", b'{"usage":{"total":9}}').more


def test_the_query_leaves_out_size_and_position():
    arguments = {"project_id": 1, "since_id": 4, "limit": 3, "first_row": 0, "after": "2026"}
    assert split_query(arguments) == ({"project_id": 1, "after": "2026"}, "since_id=4")

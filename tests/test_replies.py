"""The spellings that the rules for replies know, and those that they must leave alone."""

import json

import pytest

from toolcell import replies
from toolcell.masking import Masker
from toolcell.upstream.results import read_reply

ORDER = {"id": "o1", "name": "Zoë\nÅ", "total": 10.0, "paid": True, "note": None}


def read(*texts, parse=True, **result):
    blocks = [{"type": "text", "text": text} if isinstance(text, str) else text for text in texts]
    frame = json.dumps({"id": 1, "result": {"content": blocks, **result}}).encode()
    return read_reply(frame, wrapped=False, parse=parse, masker=Masker(()))


def is_error(value, *, tool="get", write=False, **arguments):
    text = value if isinstance(value, str) else json.dumps(value)
    forms = [read(text), read(text, parse=False), read(structuredContent=value)]
    (verdict,) = {reply.looks_like_error(tool, arguments, write=write) for reply in forms}
    return verdict


@pytest.mark.parametrize(
    ("texts", "structured"),
    [
        ([json.dumps(ORDER)], ORDER),
        ([json.dumps(ORDER, indent=2, sort_keys=True, ensure_ascii=False)], ORDER),
        ([json.dumps(ORDER | {"total": 10})], ORDER),
        ([json.dumps(ORDER)], ORDER | {"total": 10}),
        ([repr(ORDER)], ORDER),
        ([json.dumps(ORDER)] * 3, {"result": [ORDER] * 3}),
        ([json.dumps([ORDER])], {"entities": [ORDER]}),
        (["line one\n\tline “two”"], {"content": "line one\n\tline “two”"}),
        (["C:\\new\\table"], {"content": "C:\\new\\table"}),
        ([json.dumps(ORDER)], {"result": json.dumps(ORDER)}),
        (["id: o1\npaid: true"], ORDER),
        (["", " "], ORDER),
        ([{"type": "image", "data": "aGk="}], {"content": [{"type": "image", "data": "aGk="}]}),
        ([{"type": "resource_link", "uri": "doc://1"}], {"uri": "doc://1"}),
    ],
)
def test_a_copy_of_the_structured_value(texts, structured):
    assert not read(*texts, structuredContent=structured).has_unread_content


@pytest.mark.parametrize(
    "texts",
    [
        ["The body of the page"],
        ["页面的正文"],
        [json.dumps(ORDER), "Results were truncated"],
        [json.dumps(ORDER | {"body": "more"})],
        [json.dumps(ORDER | {"total": 11})],
        [json.dumps([ORDER] * 5000 + [{"id": "last"}])],
        [{"type": "image", "data": "aGk="}],
        [{"type": "audio", "data": "aGk="}],
        [{"type": "resource_link", "uri": "doc://1"}],
        [{"type": "resource", "resource": {"uri": "doc://1", "text": "The body"}}],
        [{"type": "something new"}],
    ],
    ids=lambda texts: str(texts)[:30],
)
def test_content_that_the_structured_value_lacks(texts):
    assert read(*texts, structuredContent=ORDER).has_unread_content


@pytest.mark.parametrize(
    "value",
    [
        "Error: no such order",
        "error: pathspec 'x' did not match",
        "  ERROR - connection refused",
        "[ERROR] timeout",
        "❌ **Error**: bad token",
        "### Error\nTimeout 5000ms exceeded",
        "Error executing tool refund: boom",
        "Error 404: no page",
        "MCP error -32602: bad arguments",
        "An error occurred while running the tool. Please try again.",
        "ValueError: bad id",
        "requests.exceptions.HTTPError: 500",
        "GitHub API error (404): gone",
        "Traceback (most recent call last):\n  File",
        "fatal: not a git repository",
        "404 Not Found",
        "HTTP 503",
        "Unauthorized",
        "Access denied: outside the allowed folders",
        "Failed to fetch the page",
        "Request failed with status code 400",
        "Order #W1 not found",
        "Invalid API key",
        "Error in search_pages: bad filter",
        "Error(404): gone",
        "ENOENT: no such file or directory",
        "Missing required parameter: id",
        "<error>no such order</error>",
        "Failed to create the issue: " + "the field is wrong, " * 30,
        "Request failed with status code 422: " + "the field is wrong, " * 30,
        "{'error': \"it's gone\", 'ok': False}",
        {"id": "e1", "object": "error"},
        {"data": {"error": "no"}},
        {"detail": [{"loc": ["body", "id"], "msg": "Field required"}]},
        {"success": False, "error": "no", "query": "a", "rows": [], "took": 1, "db": "b"},
        {"object": "error", "status": 400, "message": "bad id"},
        {"error": "insufficient funds", "order_id": "o1"},
        {"error": {"code": 404, "message": "gone"}},
        {"error": True},
        {"ok": False},
        {"Success": False, "Message": "no"},
        {"status": "ERROR", "reason": "no"},
        {"statusCode": 401, "message": "who?"},
        {"type": "about:blank", "title": "Out of credit", "status": 403},
        {"data": None, "errors": [{"message": "no field"}]},
        {"errorMessages": ["no issue"], "errors": {}},
        {"errcode": 40001, "errmsg": "bad"},
        {"detail": "Not Found"},
        {"result": "Error: no such order"},
        {"jsonrpc": "2.0", "id": 1, "error": {"code": -32601}},
        [{"message": "no", "errorCode": "NOT_FOUND"}],
    ],
    ids=str,
)
@pytest.mark.parametrize("write", [False, True])
def test_an_unmarked_error(value, write):
    assert is_error(value, write=write)


@pytest.mark.parametrize(
    "value",
    [
        "",
        "Done",
        "Error handling in Python: a guide",
        "Errors: 0",
        "Error: none",
        "No error: done",
        "Standard error: 0.25",
        "0 tests failed",
        "Imported 10 rows, 0 failed.",
        "Success: 10, failed: 0",
        "All sent, none failed",
        "Margin of error: 3%",
        "The error was fixed",
        "{'error': None, 'note': 'True story'}",
        {"error": {"code": "ok", "message": "", "log_id": "a1"}},
        {"error_code": 200},
        {"file": "a.log", "text": "Error: disk full"},
        "ERROR: disk full\nINFO: retrying\nINFO: done",
        "Failed to launch is a film. " * 20,
        {"id": 1, "error": None},
        {"error": "", "errors": [], "ok": True},
        {"error": False, "errcode": 0, "errmsg": "ok"},
        {"error": {"code": 0, "message": ""}},
        {"errors": 3, "warnings": 1},
        {"estimate": 4.2, "error": 0.1},
        {"status": 404, "url": "/checked"},
        {"status": 200, "message": "fine"},
        {"id": 7, "title": "Error: crash on start", "body": "Error: crash"},
        {"level": "error", "message": "Error: disk full"},
        [{"level": "error", "message": "Error: disk full"}],
        [{"error": "a"}, {"error": "b"}],
        ["Error: a", "Error: b"],
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("write", [False, True])
def test_what_is_no_error(value, write):
    assert not is_error(value, write=write)


def test_a_failed_thing_is_data_to_a_read_and_an_error_to_a_write():
    refund = {"id": "re_1", "status": "failed", "error": "card declined"}
    test = {"status": "failed", "name": "test_a", "duration": 2}
    mutation = {"data": {"orderCancel": {"userErrors": [{"message": "too late"}]}}}
    for value in (refund, test, mutation):
        assert (is_error(value), is_error(value, write=True)) == (False, True)


@pytest.mark.parametrize("texts", [("Error: no", "Try another id"), ('{"error": "no"}', "Advice")])
def test_an_error_with_advice_in_a_second_block(texts):
    assert read(*texts).looks_like_error("get", {}, write=False)


def test_objects_with_no_key_in_common_are_not_the_items_of_a_list():
    assert read('{"rows": []}', '{"took": 2}').blocks is None


def test_an_error_that_the_call_asked_for_is_data():
    assert not is_error({"errors": [{"title": "a"}]}, tool="list_errors")
    assert not is_error({"id": 1, "status": "failed"}, write=True, status="failed")


def test_log_lines_in_blocks_of_their_own_are_no_error():
    assert not read("Error: a", "Error: b").looks_like_error("tail", {}, write=False)


@pytest.mark.parametrize(
    ("text", "held"),
    [
        ("[{'n': 1, 'ok': True}]", replies.PYTHON_LITERAL),
        ("{'n': 1}", replies.PYTHON_LITERAL),
        ("[(1, 2), (3, 4)]", replies.PYTHON_LITERAL),
        ("[1, None]", replies.PYTHON_LITERAL),
        ("{1: 2}", replies.PYTHON_LITERAL),
        ('{"n": 1}\n{"n": 2}', "JSON lines"),
        ('Found 2 rows:\n[{"n": 1}]', "JSON inside other text"),
        ("```json\n[1]\n```", "JSON inside other text"),
        ("[INFO] it's up", None),
        ("(1) First", None),
        ("plain", None),
    ],
)
def test_the_format_of_a_text(text, held):
    assert replies.text_format(text) == held

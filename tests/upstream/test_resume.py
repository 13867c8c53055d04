"""Reply streams that break, and are resumed without sending the write again."""

import pytest
from aiohttp import web

from tests.servers import rogue
from tests.upstream.connected import connected
from toolcell.sse import SseParser
from toolcell.upstream import Unanswered, http

OPENING = "id: e1\nretry: 1\ndata:\n\n"
REPLY = 'data: {"id":$ID,\ndata: "result":{"structuredContent":7}}\n\n'


async def write(*answers):
    """The outcome of a write that gets these answers in turn, and the id that each resume named.

    An answer is the text of an event stream, or the arguments of a response. The last one repeats.
    """
    requests, resumed = [], []

    async def answer(request, tool):
        if tool:
            requests.append((await request.json())["id"])
        elif last_id := request.headers.get("Last-Event-ID"):
            resumed.append(last_id)
        else:
            return None
        given = answers[min(len(resumed), len(answers) - 1)]
        if isinstance(given, dict):
            return web.Response(**given)
        events = given.replace("$ID", str(requests[0]))
        return web.Response(text=events, content_type="text/event-stream")

    async with (
        rogue.intercepting(answer) as origin,
        connected(rogue.table(url=f"{origin}/mcp")) as client,
    ):
        try:
            outcome = await client.value("ok", write=True)
        except Unanswered as error:
            outcome = error
    assert len(requests) == 1
    return outcome, resumed


@pytest.mark.parametrize(
    "cut", ["id: e", "id: e2\n", 'id: e2\ndata: {"id":', "id: e2\nevent: other\ndata: {}\n"]
)
async def test_an_event_that_was_cut_is_asked_for_again(cut):
    assert await write(OPENING + cut, "\n" + cut, REPLY) == (7, ["e1", "e1"])


async def test_a_stream_may_break_many_times_while_it_makes_progress():
    steps = [step for n in range(2, 8) for step in ("", f"id: e{n}\ndata:\n\n")]
    outcome, resumed = await write(OPENING, *steps, REPLY)
    assert (outcome, resumed[:5], resumed[-1]) == (7, ["e1", "e1", "e2", "e2", "e3"], "e7")


def test_the_last_id_and_the_wait_outlast_a_break():
    events = SseParser(lambda data: None, lambda: None)
    events.feed(b"id: e1\nretry: 7000\n\nid: e2\n")
    events.discard()
    events.feed(b"data: x\n\n")
    assert (events.last_id, events.retry) == ("e1", 7)


async def test_a_stream_with_no_whole_event_is_not_resumed():
    outcome, resumed = await write("id: e1\ndata:", REPLY)
    assert (str(outcome), resumed) == (f"server 'rogue' {http._BROKEN}", [])


@pytest.mark.parametrize("status", [409, 429, 502, 503])
async def test_a_busy_server_is_asked_to_resume_again(status):
    busy = {"status": status, "headers": {"Retry-After": "0"}}
    assert await write(OPENING, busy, REPLY) == (7, ["e1", "e1"])


@pytest.mark.parametrize(
    ("answer", "why", "tries"),
    [
        ("", "3 resumes brought nothing new", 3),
        (OPENING, "3 resumes brought nothing new", 3),
        ({"status": 503}, "could not be resumed: it answered HTTP 503", 3),
        ({"status": 429, "headers": {"Retry-After": "900"}}, "HTTP 429; it asks for a wait", 1),
        ({"status": 404}, "could not be resumed: it refused the request with HTTP 404", 1),
        ({"status": 500}, "could not be resumed: it answered HTTP 500", 1),
        ({"text": "<p>", "content_type": "text/html"}, "text/html instead of an event stream", 1),
    ],
)
async def test_a_resume_that_fails_says_why_and_leaves_the_write_in_doubt(
    answer, why, tries, monkeypatch
):
    monkeypatch.setattr(http, "MAX_STALLED_RESUMES", 3)
    outcome, resumed = await write(OPENING, answer)
    assert why in str(outcome)
    assert resumed == ["e1"] * tries

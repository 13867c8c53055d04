import json

import pytest

from toolcell.limits import KIB, MIB
from toolcell.sse import read_events
from toolcell.upstream import TooLarge
from toolcell.upstream.messages import McpEventParser, MessageReader, reply_id

STREAM = (
    '\ufeffdata: {"method":"first"}\n\n: a comment\nevent: other\ndata: {"id":1,"result":0}\n\n'
    'id: 7\nevent: message\ndata:{"id":1,\ndata: "result":"é"}\n\n'
)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
async def test_events_do_not_depend_on_line_endings_or_on_how_bytes_arrive(ending, size):
    heard = []
    reader = MessageReader(heard.append, shared=True)
    reply = reader.expect(1, KIB)
    events = McpEventParser(reader)
    data = STREAM.replace("\n", ending).encode()
    for start in range(0, len(data), size):
        events.feed(data[start : start + size])
    assert json.loads(reply.result())["result"] == "é"
    assert [message.method for message in heard] == ["first"]
    assert events.last_id == "7"


async def test_a_reply_is_held_to_its_own_callers_cap_before_it_ends():
    reader = MessageReader(print, shared=True)
    small, large = reader.expect(1, KIB), reader.expect(2, 100 * MIB)
    reader.add(b'{"id":1,"result":"' + b"x" * MIB)
    assert isinstance(small.result(), TooLarge)
    assert not large.done()


@pytest.mark.parametrize(
    "message",
    [b'{"result":{"a":1,"id":5}}', b'{"id":5,"method":"ping"}', b'{"result":",\\"id\\":5}"}'],
)
def test_data_cannot_pose_as_a_replys_id(message):
    assert reply_id(message, message) is None


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("size", [1, 3, 1000])
async def test_whole_events_are_read_whatever_their_name(ending, size):
    data = (STREAM + "data:\n\ndata: unfinished\n").replace("\n", ending).encode()

    async def chunks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    assert [json.loads(event) async for event in read_events(chunks())] == [
        {"method": "first"},
        {"id": 1, "result": 0},
        {"id": 1, "result": "é"},
    ]

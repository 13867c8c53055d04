"""An MCP server that misbehaves on request, which no SDK would let it do.

`async with serving(kind) as table` gives its `[servers.rogue]` table. Kinds: `stdio`, `json` and
`stream` (streamable HTTP, answering in JSON or in events) and `sse`. Its tools:

    say(frames)   send each frame as one message. A frame is a list of [text, repeat] pieces, in
                  Latin-1, with $ID standing for the request's id
    ok()          answer "ok"
    drop()        hang up; `calls()` counts these
    listing(...)  set what `tools/list` answers: `tools`, `page_size`, and `cursor` ("same", "new")
    heard()       the replies that the client gave to the server's own requests
"""

import asyncio
import contextlib
import json
import sys

KINDS = ("stdio", "json", "stream", "sse")
TOOLS = [{"name": "ok", "inputSchema": {"type": "object"}}]


class HangUp(Exception):
    pass


class Rogue:
    def __init__(self, tools=()):
        listed = [{"name": name, "inputSchema": {"type": "object"}} for name in tools]
        self.listing = {"tools": listed} if listed else {}
        self.calls = 0
        self.heard = []

    def page(self, cursor):
        tools = self.listing.get("tools", TOOLS)
        start = int(cursor or 0)
        end = start + self.listing.get("page_size", len(tools))
        following = {"same": "1", "new": str(start + 1)}.get(self.listing.get("cursor"))
        following = following or (str(end) if end < len(tools) else None)
        return {"tools": tools[start:end], "nextCursor": following}

    def call(self, name, arguments):
        if name == "drop":
            self.calls += 1
            raise HangUp
        if name == "listing":
            self.listing = arguments
        value = {"calls": self.calls, "heard": self.heard}.get(name, "ok")
        return {"content": [], "structuredContent": value}

    def answer(self, message):
        """The messages to send, each as an iterable of bytes."""
        if "method" not in message:
            self.heard.append(message)
        if "method" not in message or "id" not in message:
            return []
        params = message["params"]
        if params.get("name") == "say":
            return [pieces(frame, message["id"]) for frame in params["arguments"]["frames"]]
        if message["method"] == "initialize":
            about = {"name": "rogue", "version": "1"}
            reply = {"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": about}
            reply = {"result": reply}
        elif message["method"] == "tools/list":
            reply = {"result": self.page(params.get("cursor"))}
        elif message["method"] == "tools/call":
            reply = {"result": self.call(params["name"], params["arguments"])}
        else:
            reply = {"error": {"code": -32601, "message": "Method not found"}}
        return [[json.dumps({**reply, "jsonrpc": "2.0", "id": message["id"]}).encode()]]


def pieces(frame, request):
    for text, repeat in frame:
        data = text.replace("$ID", str(request)).encode("latin-1")
        for start in range(0, repeat, 65536):
            yield data * min(65536, repeat - start)


async def send(response, frames, before=b"", after=b""):
    with contextlib.suppress(ConnectionError):
        for frame in frames:
            await response.write(before)
            for piece in frame:
                await response.write(piece)
            await response.write(after)


def application(kind, tools=()):
    from aiohttp import web

    rogue = Rogue(tools)
    streams = []
    events = {"before": b"event: message\r\ndata: ", "after": b"\r\n\r\n"}

    async def opened(request, content_type="text/event-stream"):
        response = web.StreamResponse(headers={"Content-Type": content_type})
        await response.prepare(request)
        return response

    async def get(request):
        if kind != "sse":
            return web.Response(status=405)
        response = await opened(request)
        streams.append((request, queue := asyncio.Queue()))
        await response.write(b"event: endpoint\ndata: /mcp?stream=%d\n\n" % (len(streams) - 1))
        while True:
            await send(response, await queue.get(), **events)

    async def post(request):
        stream, queue = streams[int(request.query["stream"])] if kind == "sse" else (request, None)
        try:
            frames = rogue.answer(await request.json())
        except HangUp:
            stream.transport.abort()
            frames = []
        if queue:
            queue.put_nowait(frames)
        if queue or not frames:
            return web.Response(status=202)
        if kind == "json":
            await send(response := await opened(request, "application/json"), frames[-1:])
        else:
            await send(response := await opened(request), frames, **events)
        return response

    app = web.Application(client_max_size=2**24)
    app.add_routes([web.get("/mcp", get), web.post("/mcp", post)])
    return app


@contextlib.asynccontextmanager
async def listening(app, port=0, tls=None):
    """Serve an aiohttp application on a free loopback port, and give its origin."""
    from aiohttp import web

    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def intercepting(answer, kind="json"):
    """This server, with `answer(request, tool)` getting the first say."""
    from aiohttp import web

    @web.middleware
    async def intercept(request, handler):
        body = await request.json() if request.method == "POST" else {}
        response = await answer(request, body.get("params", {}).get("name"))
        return await handler(request) if response is None else response

    app = application(kind)
    app.middlewares.append(intercept)
    return listening(app)


def table(**keys):
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in {**keys, "read": ["*"]}.items()]
    return "[servers.rogue]\n" + "".join(lines)


@contextlib.asynccontextmanager
async def serving(kind, tools=()):
    """`tools` are the names that it lists at first, if not just `ok`."""
    if kind == "stdio":
        yield table(command=[sys.executable, __file__, *tools])
        return
    async with listening(application(kind, tools)) as origin:
        yield table(url=f"{origin}/mcp", transport="sse" if kind == "sse" else "http")


def main():
    rogue = Rogue(sys.argv[1:])
    print("Starting up...", flush=True)
    with contextlib.suppress(HangUp, BrokenPipeError):
        for line in sys.stdin.buffer:
            for frame in rogue.answer(json.loads(line)):
                sys.stdout.buffer.writelines(frame)
                print(flush=True)


if __name__ == "__main__":
    main()

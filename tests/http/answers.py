"""Read an answer, and check on the way that it has the form that its status calls for."""

import asyncio
import contextlib

from yarl import URL


async def ok(sent):
    async with sent as response:
        assert response.status == 200, await response.text()
        return await (response.json() if "json" in response.content_type else response.text())


async def refused(sent, status, field=None):
    async with sent as response:
        assert response.status == status, await response.text()
        problem = await response.json(content_type="application/problem+json")
    assert problem["status"] == status
    if field is not None:
        assert problem["field"] == field
        assert problem["detail"].startswith(field)
    return problem | {"headers": response.headers}


@contextlib.asynccontextmanager
async def raw(url):
    reader, writer = await asyncio.open_connection(URL(url).host, URL(url).port)
    try:
        async with asyncio.timeout(30):
            yield reader, writer
    finally:
        writer.transport.abort()

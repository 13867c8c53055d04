"""The bridge without HTTP: a chat request in, steps out."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, Self

from toolcell.bridge.chat import Chat, parse_chat
from toolcell.bridge.errors import ChatError
from toolcell.bridge.exchange import Exchange
from toolcell.bridge.model import ModelServer
from toolcell.bridge.options import BridgeOptions
from toolcell.bridge.runs import Caller
from toolcell.bridge.steps import Answer, Step
from toolcell.contract import OWNER, Grant, Refused
from toolcell.service import Toolcell


class Bridge:
    """A model with code execution. Use it with `async with`, or call `close`."""

    def __init__(self, cell: Toolcell, options: BridgeOptions) -> None:
        self.options = options
        self._cell = cell
        self._model = ModelServer(options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._model.close()

    async def models(self, *, grant: Grant = OWNER) -> list[dict[str, Any]]:
        """The model server's models, each with an `id`. Raises ChatError."""
        _authorise(grant)
        return await self._model.models()

    async def answer(
        self,
        chat: Chat,
        emit: Callable[[Step], None],
        *,
        grant: Grant = OWNER,
        policy: str | None = None,
        session: str | None = None,
        retried: bool = False,
    ) -> Answer:
        """Answer a request, giving `emit` each step on the way. Raises ChatError."""
        _authorise(grant)
        try:
            caller = Caller(grant, self._cell.policy_for(policy, grant).name, session)
        except Refused as refused:
            raise ChatError.of(refused) from None
        return await Exchange(
            self._cell, self._model, self.options, chat, caller, emit, retried=retried
        ).run()

    async def converse(
        self,
        request: Mapping[str, Any],
        *,
        grant: Grant = OWNER,
        policy: str | None = None,
        session: str | None = None,
    ) -> AsyncGenerator[Step]:
        """The steps of a chat completions request, ending in an Answer. Raises ChatError.

        ModelText comes only if the request has `"stream": True`. Closing the generator cancels
        the model call or the script under way.
        """
        steps: asyncio.Queue[Step | None] = asyncio.Queue()
        chat = parse_chat(request)
        work = asyncio.create_task(
            self.answer(chat, steps.put_nowait, grant=grant, policy=policy, session=session)
        )
        work.add_done_callback(lambda _: steps.put_nowait(None))
        try:
            while step := await steps.get():
                yield step
            yield work.result()
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)


def _authorise(grant: Grant) -> None:
    if "execute" not in grant.scopes:
        raise ChatError(403, "The grant lacks the scope `execute`")

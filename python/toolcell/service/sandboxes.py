"""The engines, each imported and started when it is first wanted."""

from toolcell.contract import EngineName, Refused
from toolcell.engines.base import Engine, EngineUnavailable
from toolcell.record import Sandbox


def _new_engine(name: EngineName) -> Engine:
    if name == "monty":
        from toolcell.engines.monty import MontyEngine

        return MontyEngine()
    from toolcell.engines.wasm import WasmEngine

    return WasmEngine()


class Sandboxes:
    def __init__(self) -> None:
        self._engines: dict[EngineName, Engine] = {}

    async def get(self, name: EngineName) -> tuple[Engine, Sandbox]:
        """Raises Refused."""
        if (engine := self._engines.get(name)) is None:
            engine = self._engines[name] = _new_engine(name)
        try:
            return engine, await engine.start()
        except EngineUnavailable as error:
            raise Refused(503, f"the {name} engine cannot start: {error}", retry_after=30) from None

    def pids(self) -> list[int]:
        return [pid for engine in self._engines.values() for pid in engine.pids()]

    async def close(self) -> None:
        while self._engines:
            await self._engines.popitem()[1].close()

"""A server that runs as a child process, with one message a line."""

import asyncio
import contextlib
import os
import signal
import sys
from typing import cast

import structlog
from mcp.client.stdio import get_default_environment

from toolcell.limits import KIB, MIB
from toolcell.masking import Masker
from toolcell.policy import Server
from toolcell.sse import feed_lines
from toolcell.upstream.connection import Headers, RpcRequest, SharedStreamConnection
from toolcell.upstream.errors import NotSent, Unreachable, UpstreamError

log = structlog.get_logger("toolcell.upstream")

MAX_UNREAD = 32 * MIB
_MAX_LOG_LINE = 16 * KIB
_MAX_LOG_LINES_A_SECOND = 100
_STDIN, _STDOUT = 0, 1


class _StderrLog:
    """A server's standard error, masked, as log events."""

    def __init__(self, server: str, masker: Masker) -> None:
        self.last = ""
        self._server = server
        self._masker = masker
        self._line = b""
        self._second = self._logged = 0

    def add(self, piece: bytes) -> None:
        self._line = (self._line + piece)[:_MAX_LOG_LINE]

    def end(self) -> None:
        line, self._line = self._line, b""
        if not line.strip():
            return
        if (second := int(asyncio.get_running_loop().time())) != self._second:
            self._second, self._logged = second, 0
        if self._logged < _MAX_LOG_LINES_A_SECOND:
            self._logged += 1
            # A truncated line could end in part of a secret, which would not be masked.
            whole = len(line) < _MAX_LOG_LINE
            self.last = (
                self._masker.line(line.decode("utf-8", "replace")) if whole else "(too long)"
            )
            log.info("server_stderr", server=self._server, line=self.last)


class StdioConnection(SharedStreamConnection, asyncio.SubprocessProtocol):
    """The process, and its three pipes."""

    def __init__(self, server: Server, masker: Masker) -> None:
        super().__init__()
        self._server = server
        self._stderr = _StderrLog(server.name, masker)
        self._process: asyncio.SubprocessTransport | None = None
        self._exited = asyncio.Event()
        self._ignore_output = False

    def check_headers(self, headers: Headers) -> None:
        raise NotSent(f"runs on stdio, which cannot carry the header {next(iter(headers))!r}")

    async def open(self) -> None:
        assert self._server.command
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                *self._server.command,
                env=get_default_environment() | self._server.env,
                cwd=self._server.cwd,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise NotSent(f"could not be started: {error}") from None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(_STDIN))

    async def _send(self, request: RpcRequest) -> None:
        await self._post(request.body)

    async def _post(self, body: bytes) -> None:
        if self._stdin.is_closing():
            raise Unreachable("has exited")
        if self._stdin.get_write_buffer_size() > MAX_UNREAD:
            raise NotSent("is not reading its input")
        self._stdin.write(body + b"\n")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != _STDOUT:
            feed_lines(data, self._stderr.add, self._stderr.end)
        elif not self._ignore_output:
            try:
                feed_lines(data, self._reader.add, self._reader.end)
            except UpstreamError as error:
                self._ignore_output = True
                self._fail_all(str(error))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd in (_STDIN, _STDOUT):
            self.mark_lost("has exited")
        if fd == _STDOUT:
            self._spawn(self._finish_after_output())

    def process_exited(self) -> None:
        self._exited.set()
        self.mark_lost("has exited")
        # Kill its process group now, before the system can reuse the id.
        self._signal(force=True)
        self._spawn(self._finish_after_output())

    async def _finish_after_output(self) -> None:
        # Give the pipes time to deliver the last replies and error lines.
        await asyncio.sleep(0.25)
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        assert self._process
        self._stderr.end()
        status = self._process.get_returncode()
        reason = "closed its output" if status is None else f"exited with status {status}"
        # Only during the handshake: later output may be about another tenant's call.
        if self._stderr.last and self.version is None:
            reason += f": {self._stderr.last}"
        self._fail_all(reason)
        self.lost = reason

    def _signal(self, *, force: bool) -> None:
        assert self._process
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.get_pid(), signal.SIGKILL if force else signal.SIGTERM)

    async def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), seconds)
        return self._exited.is_set()

    async def _close_transport(self) -> None:
        self._fail_all("was disconnected")
        if not self._process:
            return
        try:
            self._stdin.close()
            for force in (False, True):
                if not await self._ends_within(1):
                    self._signal(force=force)
            await self._ends_within(5)
        finally:
            self._process.close()

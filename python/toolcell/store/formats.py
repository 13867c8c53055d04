"""How values are spelled in the database. What one release writes, every later one must read."""

import hashlib
import json
import re
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import quote

import msgspec

from toolcell.contract import Request
from toolcell.record import Record, Summary
from toolcell.store.errors import StoreError

VERSION = 1

_T = TypeVar("_T")
_PLAIN = re.compile(r"[A-Za-z0-9_.~@:/-]{0,200}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


class _Envelope(msgspec.Struct):
    version: int
    value: msgspec.Raw


class RunRow(NamedTuple):
    """The columns of `runs` that follow from a record."""

    id: str
    tenant: str
    subject: str
    policy: str
    session: str
    mode: str
    status: str
    created_at: int
    writes: int
    summary: str
    body: str


def tag(text: str | None) -> str:
    """A short ASCII stand-in to index and compare: distinct texts get distinct tags.

    PostgreSQL takes no NUL in text and no long value in an index. Ordinary names stay as they are.
    """
    if text is None:
        return "%none"
    if _PLAIN.fullmatch(text):
        return text
    raw = text.encode("utf-8", "surrogatepass")
    if len(raw) > 200:
        return "%sha256:" + hashlib.sha256(raw).hexdigest()
    return quote(raw, safe="@:/")


def to_millis(moment: datetime) -> int:
    """Unix milliseconds. A time with no zone is UTC."""
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MILLISECOND


def from_millis(millis: int) -> datetime:
    return _EPOCH + millis * _MILLISECOND


def pack(value: msgspec.Struct) -> str:
    """JSON text that carries its format's version. Raises StoreError."""
    envelope = {"version": VERSION, "value": value}
    try:
        try:
            return msgspec.json.encode(envelope).decode()
        except UnicodeEncodeError:
            # Half a surrogate pair has no UTF-8 form, and must not cost a run its record.
            text = json.dumps(msgspec.to_builtins(envelope), ensure_ascii=False, allow_nan=False)
            return _SURROGATE.sub("\ufffd", text)
    except (TypeError, ValueError, RecursionError) as error:
        raise StoreError(f"a record cannot be written as JSON: {error}") from None


def _with_unchecked_request(body: msgspec.Raw) -> Record:
    """The rules for a new request, such as a session's length, do not bind a stored one."""
    fields = msgspec.json.decode(body, type=dict[str, Any])
    stored = msgspec.convert(fields.get("request"), dict[str, Any])
    stored["now"] = msgspec.convert(stored.get("now"), datetime | None)
    record = msgspec.convert({**fields, "request": {}}, Record)
    record.request = Request(**{k: v for k, v in stored.items() if k in Request.__struct_fields__})
    return record


def unpack(text: str, kind: type[_T]) -> _T:
    """The value that `pack` was given. Raises StoreError."""
    try:
        envelope = msgspec.json.decode(text, type=_Envelope)
        if envelope.version > VERSION:
            raise StoreError(
                f"this record was written by a newer Toolcell (format {envelope.version}; "
                f"this release reads up to {VERSION}): upgrade Toolcell"
            )
        try:
            return msgspec.json.decode(envelope.value, type=kind)
        except msgspec.ValidationError:
            if kind is not Record:
                raise
            return cast(_T, _with_unchecked_request(envelope.value))
    except msgspec.DecodeError as error:
        raise StoreError(f"a stored record is damaged: {error}") from None


def run_row(record: Record) -> RunRow:
    request, result, grant = record.request, record.result, record.grant
    summary = Summary(
        id=record.id,
        created_at=record.created_at,
        status=result.status,
        error_kind=result.error.kind if result.error else None,
        policy=request.policy or "",
        engine=result.usage.engine,
        mode=request.mode or "write",
        subject=grant.subject,
        session=request.session,
        tool_calls=result.usage.tool_calls,
        writes=len(record.writes),
        wall_ms=result.usage.wall_ms,
    )
    return RunRow(
        tag(record.id),
        tag(grant.tenant),
        tag(grant.subject),
        tag(request.policy),
        tag(request.session),
        summary.mode,
        summary.status,
        to_millis(record.created_at),
        summary.writes,
        pack(summary),
        pack(record),
    )


def progress(row: RunRow) -> dict[str, Any]:
    """The columns that change as a run goes on."""
    return {"status": row.status, "summary": row.summary, "body": row.body}

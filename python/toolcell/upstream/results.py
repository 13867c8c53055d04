"""Turn a tool's reply into the JSON that a script sees, without building its values."""

import re

import msgspec
from msgspec import Raw, Struct

from toolcell.masking import Masker
from toolcell.upstream.errors import Unanswered
from toolcell.upstream.messages import RpcResponse, decode, result_of
from toolcell.upstream.slices import is_long_list, unescape

MAX_ERROR = 4000

_NULL = b"null"
_CONTAINER = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*(?=[\[{])")


class Reply(Struct, frozen=True):
    """A server's answer: a value as JSON, or the tool's own error."""

    value: bytes
    error: str | None = None
    request_state: str | None = None
    """Set if the server needs no input, and only asks for the call again with this state."""


class _Resource(Struct, rename="camel", gc=False):
    mime_type: str | None = None
    uri: str | None = None
    text: str | None = None
    blob: str | None = None


class _ContentBlock(Struct, rename="camel", gc=False):
    type: str
    mime_type: str | None = None
    uri: str | None = None
    # Not decoded: beside structured content, the text is an unused copy of it.
    text: Raw = Raw(_NULL)
    data: Raw = Raw(_NULL)
    resource: _Resource | None = None


class _CallResult(Struct, rename="camel"):
    content: list[_ContentBlock] | None = None
    structured_content: Raw = Raw(_NULL)
    is_error: bool | None = None
    result_type: str | None = None
    input_requests: dict[str, Raw] | None = None
    request_state: str | None = None


class _Wrapper(Struct, forbid_unknown_fields=True):
    result: Raw


_RESPONSE = msgspec.json.Decoder(RpcResponse[_CallResult])
_WRAPPER = msgspec.json.Decoder(_Wrapper)
_RAW = msgspec.json.Decoder(Raw)
_STRING = msgspec.json.Decoder(str)


def _first_byte(value: Raw) -> bytes:
    return bytes(memoryview(value)[:1])


def _embedded_json(text: bytes) -> bytes | None:
    if not (opening := _CONTAINER.match(text)):
        return None
    text = text[opening.end() :].rstrip(b" \t\r\n")
    try:
        return text if is_long_list(text) else bytes(decode(text, _RAW))
    except Unanswered:
        return None


def decode_text(text: str) -> bytes:
    """JSON for a tool's text: the object or array that it holds, or else the string itself."""
    encoded = text.encode("utf-8", "replace")
    return _embedded_json(encoded) or msgspec.json.encode(encoded.decode())


def _json_of(value: Raw, parse: bool) -> bytes:
    embedded = _embedded_json(unescape(value)) if parse and _first_byte(value) == b'"' else None
    return embedded or bytes(value)


def _unwrap(value: Raw) -> Raw:
    try:
        return _WRAPPER.decode(value).result
    except msgspec.ValidationError:
        return value


def _describe(block: _ContentBlock) -> dict[str, object]:
    fields: dict[str, object]
    if resource := block.resource:
        mime_type = resource.mime_type
        fields = {"text": resource.text, "data": resource.blob, "uri": resource.uri}
    else:
        mime_type = "text/plain" if block.type == "text" else block.mime_type
        fields = {"text": block.text, "data": block.data, "uri": block.uri}
    present = {key: value for key, value in fields.items() if value not in (None, Raw(_NULL))}
    return {"type": block.type, "mime_type": mime_type, **present}


def _value(result: _CallResult, wrapped: bool, parse: bool) -> bytes:
    if _first_byte(structured := result.structured_content) != b"n":
        return _json_of(_unwrap(structured) if wrapped else structured, parse)
    if not (blocks := result.content):
        return _NULL
    if any(block.type != "text" for block in blocks):
        return msgspec.json.encode([_describe(block) for block in blocks])
    values = [_json_of(block.text, parse) for block in blocks]
    return values[0] if len(values) == 1 else b"[%b]" % b",".join(values)


def _error_text(result: _CallResult) -> str:
    blocks = result.content or ()
    text = "\n".join(
        _STRING.decode(block.text) for block in blocks if _first_byte(block.text) == b'"'
    )
    if text or _first_byte(result.structured_content) == b"n":
        return text
    return bytes(result.structured_content).decode()


def read_reply(
    frame: bytes, *, wrapped: bool, parse: bool, masker: Masker, raw: bool = False
) -> Reply:
    """Decode the reply to a `tools/call`. Raises Unanswered if it is malformed.

    `wrapped` says that the tool's output schema is an SDK's `{"result": ...}` wrapper, and
    `parse` that text which holds a JSON object or array is returned as that JSON.
    """
    response = decode(frame, _RESPONSE)
    if response.error:
        error = response.error.message
    elif (result := result_of(response)).is_error:
        error = _error_text(result)
    elif result.result_type not in (None, "complete"):
        error = "the tool asked for user input or to be polled later, which Toolcell cannot do"
        if result.result_type == "input_required" and not result.input_requests:
            return Reply(_NULL, error, result.request_state)
    else:
        return Reply(masker.json(_value(result, wrapped, parse)))
    error = masker.text(error) or "the tool failed and gave no reason"
    return Reply(_NULL, error if len(error) <= MAX_ERROR else error[:MAX_ERROR] + "…")

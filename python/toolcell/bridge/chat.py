"""A caller's request, checked once, with its tools sorted by the policy."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from toolcell.bridge.errors import ChatError
from toolcell.bridge.messages import EXECUTE, Message
from toolcell.contract import ToolSpec
from toolcell.policy import Policy

MAX_MESSAGES = 10_000
MAX_TOOLS = 2000

# One reply is built from several model calls, so these would describe only a part of it.
_UNSUPPORTED = (
    "audio",
    "continue_final_message",
    "echo",
    "function_call",
    "functions",
    "logprobs",
    "prompt_logprobs",
    "return_token_ids",
    "top_logprobs",
    "use_beam_search",
    "web_search_options",
)
# A server that constrains its output to a format cannot call a tool in that same reply.
_FORMATS = (
    "response_format",
    "structured_outputs",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "grammar",
    "json_schema",
)
_OURS = ("messages", "tools", "tool_choice", "stream", "stream_options", "n")

_Name = Annotated[str, Meta(min_length=1, max_length=256)]


class _Part(Struct):
    type: str
    text: str | None = None

    def __post_init__(self) -> None:
        if self.type == "text" and self.text is None:
            raise ValueError("A text part needs `text`")


class _Invoked(Struct):
    name: str
    arguments: str = ""


class _Call(Struct):
    id: str
    function: _Invoked


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("A tool message needs `tool_call_id`")


class _Function(Struct):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    model: _Name
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    modalities: list[Literal["text"]] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None


class Chat(Struct, frozen=True, kw_only=True):
    """One request. `passed` goes with every model call, and `format` with the answer's alone."""

    messages: list[Message]
    passed: dict[str, Any]
    format: dict[str, Any]
    tools: dict[str, Message]
    choice: Literal["auto", "none", "required", "named"]
    named: str | None
    parallel: bool
    stream: bool
    include_usage: bool
    token_limits: tuple[int, ...]
    end_user: dict[str, Any]


class Routes(Struct, frozen=True):
    """The caller's tools: for scripts, for the model itself, and for neither."""

    script: list[ToolSpec]
    direct: dict[str, Message]
    withheld: list[str]


def _refuse(param: str, problem: str) -> ChatError:
    return ChatError(400, f"{param}: {problem}", param=param)


def parse_chat(fields: Mapping[str, Any]) -> Chat:
    """Raises ChatError (400) for a request that is malformed or cannot be honoured."""
    for name in _UNSUPPORTED:
        if fields.get(name) or (name == "web_search_options" and fields.get(name) is not None):
            advice = "use `tools`" if name.startswith("function") else "leave it out"
            raise _refuse(name, f"not supported together with code execution; {advice}")
    try:
        body = msgspec.convert(fields, _Body)
    except msgspec.ValidationError as error:
        param = str(error).partition("`$.")[2].rstrip("`") or None
        raise ChatError(400, str(error)[:300], param=param) from None
    if body.n not in (None, 1):
        raise _refuse("n", "must be 1: each choice would run scripts, and writes, of its own")

    tools = {tool["function"]["name"]: tool for tool in fields.get("tools") or ()}
    if EXECUTE in tools:
        raise _refuse("tools", f"the name {EXECUTE} belongs to the bridge; rename that tool")
    if len(tools) != len(body.tools or ()):
        raise _refuse("tools", "two tools have the same name")
    choice = body.tool_choice or "auto"
    named = choice.function.name if isinstance(choice, _Tool) else None
    if named not in (None, EXECUTE, *tools):
        raise _refuse("tool_choice", f"{named!r} is not in `tools`")

    given = {name: value for name, value in fields.items() if value is not None}
    formats = {name: given.pop(name) for name in _FORMATS if name in given}
    return Chat(
        messages=list(fields["messages"]),
        passed={name: value for name, value in given.items() if name not in _OURS},
        format={name: value for name, value in formats.items() if value != {"type": "text"}},
        tools=tools,
        choice="named" if isinstance(choice, _Tool) else choice,
        named=named,
        parallel=body.parallel_tool_calls is not False,
        stream=bool(body.stream),
        include_usage=bool(body.stream_options and body.stream_options.include_usage),
        token_limits=tuple(n for n in (body.max_tokens, body.max_completion_tokens) if n and n > 0),
        end_user={name: given[name] for name in ("user", "safety_identifier") if given.get(name)},
    )


def route_tools(chat: Chat, policy: Policy, *, fenced: bool) -> Routes:
    """Sort the caller's tools by the policy's `[client]` table. Raises ChatError."""
    routes = Routes([], {}, [])
    for name, tool in chat.tools.items():
        where = policy.client_route(name)
        if name == chat.named and where != "direct":
            # Flows see only scripts' calls, so only the policy may take a tool out of their sight.
            watched = policy.flows_into("client", name) or policy.flow_sources("client", name)
            if where is None or watched:
                why = "a flow covers it" if where else "it is not listed"
                problem = f"tool_choice: {name!r} must be `direct` in the policy's [client]: {why}"
                raise ChatError(403, problem, param="tool_choice")
        if where is None:
            routes.withheld.append(name)
        elif where == "direct" or name == chat.named:
            routes.direct[name] = tool
        else:
            function = tool["function"]
            spec = ToolSpec(
                name=name,
                description=function.get("description") or "",
                input_schema=function.get("parameters") or {"type": "object", "properties": {}},
            )
            routes.script.append(spec)
    if fenced and routes.direct:
        name = next(iter(routes.direct))
        raise _refuse("tools", f"{name!r} is direct, but with fenced code the model calls no tools")
    if fenced and chat.choice in ("required", "named"):
        raise _refuse("tool_choice", "with fenced code the model cannot be made to write a script")
    return routes

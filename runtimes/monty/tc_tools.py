"""Tools as a script sees them."""

import json

from tc_core import encode, host, stop

BLOCK, LATER, LAZY = 0, 1, 2


def pack(args, kwargs):
    try:
        return encode([args, kwargs])
    except TypeError as error:
        raise TypeError(f"The arguments cannot be sent: {error}") from None


def unpack(answer, line):
    if isinstance(answer, tuple):
        from tc_errors import tool_error

        raise tool_error(answer[0], answer[1], line, answer[2])
    try:
        return json.loads(answer)
    except ValueError as error:
        stop("unsupported", f"this tool result ({error})")


class Tool:
    """A tool, or a step on the way to one, such as `mcp` or a server.

    Monty has no `__getattr__`, so `tree` adds every name that the script spells. And it tells the
    host only where a shim called it, so `at` adds the line of each call.
    """

    _tc_spare = ()

    def __init__(self, via, name, line=None, mode=BLOCK):
        self._tc_via = via
        self._tc_name = name
        self._tc_line = line
        self._tc_mode = mode

    def __call__(self, /, *args, **kwargs):
        return send(self, self, args, kwargs)

    def __getitem__(self, name):
        return lookup(self, name)

    def __repr__(self):
        return f"<tool {self._tc_name or self._tc_via}>"


class CallTool(Tool):
    def __call__(self, /, *args, **keywords):
        # Not named parameters: Monty would refuse a tool's own keyword `name`.
        name, arguments = (*args, None, None)[:2]
        if name is None:
            name = keywords.pop("name", None)
        if arguments is None and list(keywords) == ["arguments"]:
            arguments = keywords.pop("arguments")
        tool = Tool("exact", name) if isinstance(name, str) else name
        is_dict = arguments is None or isinstance(arguments, dict)
        if type(tool) is not Tool or not is_dict or len(args) > 2:
            raise TypeError('call_tool takes a name and a dict: call_tool("server.tool", {"a": 1})')
        if self._tc_via == "raw":
            tool = Tool("raw", tool._tc_name)
        return send(self, tool, (), {**(arguments or {}), **keywords})


class Bag:
    pass


def send(site, tool, args, kwargs):
    request = (tool._tc_via, tool._tc_name, pack(args, kwargs), site._tc_line)
    if site._tc_mode == LATER:
        from tc_asyncio import start

        return start(request, unpack)
    return unpack(host.ask("call", *request, False), site._tc_line)


def _child(parent, name):
    if hasattr(parent, name):
        return getattr(parent, name)
    if parent._tc_name:
        child = Tool("mcp", f"{parent._tc_name}.{name}")
    elif parent._tc_via == "mcp" and name == "call_tool":
        child = CallTool("exact", name)
    elif parent._tc_via == "mcp" and name in ("ToolError", "ToolDenied"):
        import tc_errors

        child = getattr(tc_errors, name)
    else:
        child = Tool(parent._tc_via, name)
        for spare in parent._tc_spare:
            _child(child, spare)
    setattr(parent, name, child)
    return child


def tree(via, name, paths, spare=()):
    """A root with the dotted `paths` under it. Each server also gets the `spare` names."""
    root = Tool(via, name)
    root._tc_spare = spare
    for path in paths:
        step = root
        for part in path.split("."):
            step = _child(step, part)
    return root


def lookup(owner, name, *default):
    """`getattr`."""
    if type(owner) is Tool and isinstance(name, str) and not name.startswith("__"):
        return _child(owner, name)
    return getattr(owner, name, *default)


def bag(members):
    made = Bag()
    for name, value in members.items():
        setattr(made, name, value)
    return made


def at(callee, line, mode):
    if isinstance(callee, Tool):
        return type(callee)(callee._tc_via, callee._tc_name, line, mode)
    return callee


def on(owner, name, line, mode):
    """`at` for `owner.name(...)`, since Monty cannot take a builtin's method without calling it."""
    if isinstance(owner, (Tool, Bag)):
        return bag({name: at(lookup(owner, name), line, mode)})
    return owner


def later(callee):
    return at(callee, None, LATER)


def describe(subject=None):
    """`help`."""
    if isinstance(subject, str):
        subject = Tool("exact", subject)
    if subject is not None and not isinstance(subject, Tool):
        stop("unsupported", "help() on anything but a tool")
    name = "" if subject is None else subject._tc_name
    if not name or (subject._tc_via == "mcp" and "." not in name):
        print(Tool("helper", "search_tools")(""))
    else:
        print(Tool("helper", "describe_tool")(name))

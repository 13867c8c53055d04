"""`paginate`."""

from tc_core import host
from tc_iterators import islice
from tc_tools import LAZY, Tool, pack, unpack


class Pages:
    """Reads a page only when its first item is wanted."""

    def __init__(self, tool, args, kwargs, line):
        self.tool = tool
        self.line = line
        self.following = pack(args, kwargs)
        self.asked = set()
        self.items = []
        self.position = 0

    def __iter__(self):
        return self

    def __next__(self):
        while self.position >= len(self.items):
            if self.following is None:
                raise StopIteration
            self.items = self.turn()
            self.position = 0
        self.position += 1
        return self.items[self.position - 1]

    def turn(self):
        tool, arguments = self.tool, self.following
        self.following = None
        if arguments in self.asked:
            from tc_errors import tool_error

            message = f"{tool._tc_name} repeated a cursor that it had given before; paging stopped"
            raise tool_error("ToolError", message, self.line)
        self.asked.add(arguments)
        answer = host.ask("call", tool._tc_via, tool._tc_name, arguments, self.line, True)
        items, keywords = unpack(answer, self.line)
        if keywords is not None:
            self.following = pack((), {key: keywords[key] for key in sorted(keywords)})
        return items

    def rest(self):
        items = []
        while self.following is not None:
            items.extend(self.turn())
        return items


class Paginate(Tool):
    def __call__(self, tool, /, *args, **kwargs):
        if isinstance(tool, str):
            tool = Tool("exact", tool)
        if type(tool) is not Tool:
            raise TypeError("paginate takes the tool itself, uncalled: paginate(mcp.server.tool)")
        pages = Pages(tool, args, kwargs, self._tc_line)
        if self._tc_mode == LAZY:
            return pages
        # Builtins such as `list` cannot wait for the host, so they get pages that are already read.
        items = pages.rest()
        if lists.tracked:
            lists.made[id(items)] = items
        return items


class Lists:
    """What `paginate` gave, in a script that may take items off its front."""

    tracked = False
    made = None


lists = Lists()
lists.made = {}
peeked = {}
taken = {}


def take(source, *default):
    """`next`."""
    if id(source) not in lists.made:
        return next(source, *default)
    peeked[id(source)] = max(peeked.get(id(source), 0) - 1, 0)
    return source.pop(0) if source else next(iter(source), *default)


def peek_batch(rows, size):
    """`_tc_peek`: `islice` outside a `while` loop. Counts the items, and leaves them in place."""
    if id(rows) in lists.made:
        peeked[id(rows)] = len(rows[:size])
    return islice(rows, size)


def take_batch(rows, size):
    """`_tc_take`: `islice` in a `while` loop. Removes its items and those of an earlier peek."""
    if id(rows) not in lists.made:
        return islice(rows, size)
    whole = whole_length(rows)
    rows[: peeked.pop(id(rows), 0)] = []
    batch = islice(rows, size)
    rows[:size] = []
    taken[id(rows)] = whole - len(rows)
    return batch


def whole_length(rows):
    """`_tc_len`: `len`, with the items that `_tc_take` has removed."""
    return len(rows) + taken.get(id(rows), 0)

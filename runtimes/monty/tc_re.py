"""`re` with CPython's `$`, replacement templates and replacement functions."""

import re

VERBOSE = X = 64
UNICODE = U = 32
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "f": "\f", "v": "\v", "a": "\a", "b": "\b", "\\": "\\"}
PATTERN_PARTS = re.compile(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.")
TEMPLATE_PARTS = re.compile(r"(?s)\\g<(\w+)>|\\([1-9][0-9]?)|\\(.)|([^\\]+)")
INLINE_MULTILINE = re.compile(r"\(\?[a-z]*m")

compiled = {}


def _expand(parts, match):
    pieces = []
    for name, number, escape, text in parts:
        group = name or number
        if group:
            pieces.append(match.group(int(group) if group.isdigit() else group) or "")
        elif escape == "0":
            pieces.append("\0")
        elif escape.isalpha() and escape not in ESCAPES:
            raise re.error(f"bad escape \\{escape}")
        else:
            pieces.append(text or ESCAPES.get(escape, "\\" + escape))
    return "".join(pieces)


class Pattern:
    def __init__(self, pattern, flags):
        self.pattern = pattern
        self.flags = flags
        self._plain = re.compile(pattern, flags)
        self._before_newline = None

    def __repr__(self):
        return repr(self._plain)

    def _for(self, string):
        # The lookahead needs the slower matcher, so it is used only where it can matter.
        if not (isinstance(string, str) and string.endswith("\n") and "$" in self.pattern):
            return self._plain
        if self.flags & re.MULTILINE or INLINE_MULTILINE.match(self.pattern):
            return self._plain
        if self._before_newline is None:
            parts = PATTERN_PARTS.findall(self.pattern)
            pattern = "".join([r"(?:$|(?=\n\Z))" if part == "$" else part for part in parts])
            self._before_newline = re.compile(pattern, self.flags)
        return self._before_newline

    def search(self, string, *span):
        return self._for(string).search(string, *span)

    def match(self, string, *span):
        return self._for(string).match(string, *span)

    def fullmatch(self, string, *span):
        return self._for(string).fullmatch(string, *span)

    def findall(self, string, *span):
        return self._for(string).findall(string, *span)

    def finditer(self, string, *span):
        return iter(self._for(string).finditer(string, *span))

    def split(self, string, maxsplit=0):
        return re.split(self._for(string), string, maxsplit=maxsplit)

    def sub(self, repl, string, count=0):
        if isinstance(repl, str) and "\\" not in repl:
            return re.sub(self._for(string), repl, string, count=count)
        return self.subn(repl, string, count)[0]

    def subn(self, repl, string, count=0):
        parts = TEMPLATE_PARTS.findall(repl) if isinstance(repl, str) else None
        matches = list(self.finditer(string))
        if count:
            matches = matches[: max(count, 0)]
        pieces = []
        end = 0
        for match in matches:
            pieces.append(string[end : match.start()])
            pieces.append(repl(match) if parts is None else _expand(parts, match))
            end = match.end()
        return "".join(pieces) + string[end:], len(matches)


def compile(pattern, flags=0):
    if isinstance(pattern, Pattern):
        return pattern
    if (pattern, flags) not in compiled:
        if len(compiled) >= 512:
            compiled.clear()
        compiled[pattern, flags] = Pattern(pattern, flags)
    return compiled[pattern, flags]


def search(pattern, string, flags=0):
    return compile(pattern, flags).search(string)


def match(pattern, string, flags=0):
    return compile(pattern, flags).match(string)


def fullmatch(pattern, string, flags=0):
    return compile(pattern, flags).fullmatch(string)


def findall(pattern, string, flags=0):
    return compile(pattern, flags).findall(string)


def finditer(pattern, string, flags=0):
    return compile(pattern, flags).finditer(string)


def split(pattern, string, maxsplit=0, flags=0):
    return compile(pattern, flags).split(string, maxsplit)


def sub(pattern, repl, string, count=0, flags=0):
    return compile(pattern, flags).sub(repl, string, count)


def subn(pattern, repl, string, count=0, flags=0):
    return compile(pattern, flags).subn(repl, string, count)

"""Untrusted text, made short and harmless for a prompt, a stub or a terminal."""


def plain(text: str, width: int) -> str:
    """One printable line of at most `width` characters."""
    head = text[: width * 4]
    line = " ".join(head.split())
    if not line.isprintable():
        line = " ".join("".join(c if c.isprintable() else " " for c in line).split())
    if len(line) > width or len(head) < len(text):
        return line[: width - 1].rstrip() + "…"
    return line


def summary(text: str, width: int) -> str:
    """As `plain`, but cut after a sentence or a word."""
    line = plain(text, width)
    if not line.endswith("…"):
        return line
    stop = line.rfind(". ")
    if stop < width // 5:
        stop = line.rfind(" ")
    return line[:stop] + "…" if stop > 0 else line


def quoted(text: str, width: int = 60) -> str:
    """A Python string literal, with whatever is unprintable escaped."""
    return repr(text if len(text) <= width else text[: width - 1] + "…")


def size(text: str) -> int:
    """UTF-8 bytes, which follow tokens more closely than characters do."""
    return len(text.encode())

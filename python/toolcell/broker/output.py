"""What a script printed, never more than the limit."""

from toolcell.engines.base import Stream


class Output:
    """One budget for stdout, stderr and the result."""

    def __init__(self, limit: int) -> None:
        self._parts: dict[Stream, list[str]] = {"stdout": [], "stderr": []}
        self.room = limit
        self.truncated = False

    def write(self, stream: Stream, text: str) -> bool:
        """Keep what fits, and say whether all of it did."""
        if self.truncated:
            return False
        data = text[: self.room + 1].encode("utf-8", "replace")
        if len(data) > self.room:
            data, self.truncated = data[: self.room], True
        if kept := data.decode("utf-8", "ignore"):
            self._parts[stream].append(kept)
            self.room -= len(kept.encode()) if self.truncated else len(data)
        return not self.truncated

    def reserve(self, size: int) -> bool:
        """Count something that is kept whole or not at all."""
        if size > self.room:
            self.truncated = True
        else:
            self.room -= size
        return not self.truncated

    def text(self, stream: Stream) -> str:
        return "".join(self._parts[stream])

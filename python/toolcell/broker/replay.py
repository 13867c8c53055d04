"""Answers a script from the journal of its earlier attempts."""

from collections import deque

from toolcell.broker.journal import Entry, Journal


class Replay:
    """Calls are matched by name and arguments, not by position: builds differ in set order."""

    def __init__(self, journal: Journal) -> None:
        self._unmatched: dict[str, deque[Entry]] = {}
        for entry in journal.entries:
            self._unmatched.setdefault(entry.key, deque()).append(entry)
        answered = [entry for entry in journal.entries if entry.order is not None]
        self._answers = deque(sorted(answered, key=lambda entry: entry.order or 0))
        self._started: dict[int, int] = {}
        self._sleeps = journal.sleeps
        self.writes_left = sum(entry.sent for entry in journal.entries)
        """Writes that were sent before, and that the script has not yet come to again."""

    def match(self, key: str, id: int) -> Entry | None:
        """The earliest unmatched entry for this call."""
        if not (entries := self._unmatched.get(key)):
            return None
        entry = entries.popleft()
        self.writes_left -= entry.sent
        if entry.order is not None:
            self._started[entry.number] = id
        return entry

    def forget(self, entry: Entry) -> None:
        self._started.pop(entry.number, None)

    def sleep_comes_first(self, sleeps: int) -> bool:
        """Whether another sleep ended before the next answer."""
        return sleeps < (self._answers[0].sleeps if self._answers else self._sleeps)

    def next_answer(self, only: int | None) -> tuple[int, Entry] | None:
        for index, entry in enumerate(self._answers):
            id = self._started.get(entry.number)
            if id is not None and only in (None, id):
                del self._answers[index], self._started[entry.number]
                return id, entry
        return None

    def close(self) -> None:
        """The journal's order becomes this attempt's: what it did not receive has no place."""
        for entry in self._answers:
            entry.order = None

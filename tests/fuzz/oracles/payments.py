"""Judges a tool server's log against what approvers were shown and said yes to."""

from collections import Counter


class Payments:
    """A payment is a site, a tag that only one call of one request has, and an amount."""

    def __init__(self):
        self._approved = Counter()

    def approve(self, site, arguments):
        self._approved[site, arguments["tag"], arguments["amount"]] += 1

    def check(self, heard):
        writes = [call for call in heard if call.tool in ("pay", "note")]
        for tag, times in Counter(call.arguments["tag"] for call in writes).items():
            assert times == 1, f"at most once: the write {tag} arrived {times} times"
        paid = Counter(
            (call.site, call.arguments["tag"], call.arguments["amount"])
            for call in writes
            if call.tool == "pay"
        )
        assert paid <= self._approved, f"approval: nobody approved {[*(paid - self._approved)]}"

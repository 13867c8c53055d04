"""The rules of a policy, said again in as few lines as they take. It uses none of the product."""

from collections import Counter
from typing import NamedTuple

from tests.fuzz.generators.policies import CEILINGS, GLOBS

_MODES = ("read", "dry_run", "write")


class Expected(NamedTuple):
    ending: str | int
    """`ok`, `paused`, the limit that was reached, or the status of a refusal."""
    statuses: list
    heard: list


def _is(end, server, tool):
    return end[0] == server and end[1] in ("*", tool)


class Rules:
    """Remembers what outlasts a run: quotas by tenant, and flows by tenant and session."""

    def __init__(self, servers, flows):
        self._servers, self._flows = servers, flows
        self._used = Counter()
        self._called = set()

    def expect(self, ask):
        grant = ask.grant
        if "execute" not in grant["scopes"] or grant["policy"]:
            return Expected(403, [], [])
        if any(value > CEILINGS[key] for key, value in ask.limits.items()):
            return Expected(400, [], [])
        limits, counts = CEILINGS | ask.limits, Counter()
        statuses, heard = [], []
        for server, tool, arguments, _ in ask.calls:
            if len(statuses) == limits["tool_calls"]:
                return Expected("tool_calls", statuses, heard)
            status, sent = self._call(ask, server, tool, arguments, counts, limits["writes"])
            statuses.append("denied" if status == "writes" else status)
            if status in ("writes", "pending"):
                return Expected("paused" if status == "pending" else status, statuses, heard)
            if status == "ok":
                heard.append((server, tool, sent))
        return Expected("ok", statuses, heard)

    def _call(self, ask, server, tool, arguments, counts, most_writes):
        tenant, listed = ask.grant["tenant"], self._servers[server]
        mode = min(ask.mode or "write", ask.grant["mode"], key=_MODES.index)
        write = any(tool in GLOBS[glob] for glob in listed["write"])
        read = any(tool in GLOBS[glob] for glob in listed["read"])
        tables = {(server, g): table for g, table in listed["tools"].items() if tool in GLOBS[g]}
        actions = {
            action
            for source, target, action in self._flows
            if _is(target, server, tool)
            and any(who == (tenant, ask.session) and _is(source, *it) for who, it in self._called)
        }
        denied = not (read or write) or (write and mode == "read") or "deny" in actions
        sent, n = arguments, arguments.get("n")
        for key, table in tables.items():
            if "bind" in table:
                denied |= tenant is None or "owner" in arguments
                sent = arguments | {"owner": tenant}
            if "maximum" in table:
                denied |= type(n) is not int or n > table["maximum"]
            denied |= counts[key] >= table.get("max_calls", 99)
        if denied:
            return "denied", None
        if write and counts["writes"] == most_writes:
            return "writes", None
        counts.update([*tables, *["writes"] * write])
        if write and mode == "dry_run":
            return "planned", None
        said = [table["approval"] for table in tables.values() if "approval" in table]
        if "approve" in actions or (any(said) if said else write):
            return "pending", None
        # The flow is marked first, so a call that then runs out of quota has opened it too.
        self._called.add(((tenant, ask.session), (server, tool)))
        quotas = {(tenant, key): t["quota"] for key, t in tables.items() if "quota" in t}
        if any(self._used[key] >= most for key, most in quotas.items()):
            counts.subtract([*tables, *["writes"] * write])  # A refused call uses up nothing.
            return "denied", None
        self._used.update(list(quotas))
        return "ok", sent

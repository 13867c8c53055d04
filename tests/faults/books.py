"""The policy that the fault tests use, and the audit that each ends with."""

from collections import Counter

from toolcell.broker.broker import KEY_META

# A refund needs approval. The shop's other writes do not.
RULES = "".join(
    f"[servers.shop.tools.{tool}]\napproval = false\n"
    for tool in ("send_email", "slow_write", "crash")
)
LEASE = "3s"


def kind_of(result):
    return result["error"] and result["error"]["kind"]


def statuses(record):
    return [write["status"] for write in record["writes"]]


async def audit(server, shop, session=None):
    """Hold the shop's own log against the records, and give the number of writes that arrived."""
    logged = {}
    for run in await server.runs("wrote=true" + (f"&session={session}" if session else "")):
        record = await server.record(run)
        approvals = {one["call_id"]: one["state"] for one in record["approvals"]}
        for write in record["writes"]:
            logged[write["key"]] = write
            if write["tool"] == "refund":
                assert approvals[write["call_id"]] == "used", "a write was not approved"

    arrived = shop.writes()
    # Each test gives each write its own arguments, so this also sees a repeat under a new key.
    times = Counter((write["tool"], str(write["arguments"])) for write in arrived)
    assert set(times.values()) <= {1}, "a write arrived twice"
    for write in arrived:
        line = logged.pop(write["meta"][KEY_META], None)
        assert line, f"the record lacks {write}"
        assert (line["tool"], line["arguments"]) == (write["tool"], write["arguments"])
        assert line["status"] in ("ok", "unknown")
    assert "ok" not in [line["status"] for line in logged.values()], "a logged write never arrived"
    return len(arrived)

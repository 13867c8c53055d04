"""`toolcell lock`: pin the definition of each allowed tool."""

from collections.abc import Mapping, Sequence

import tomli_w
from msgspec import Struct

from toolcell.contract import ToolSpec
from toolcell.policy.errors import PolicyError, dotted
from toolcell.policy.model import Policy
from toolcell.policy.pins import LOCK_VERSION, Pins, fingerprint
from toolcell.policy.pins import lock_path as lock_path

Listings = Mapping[str, Sequence[ToolSpec]]

_HEADER = """\
# Written by `toolcell lock`. Commit it beside the policy.
# A tool that is not here, or whose definition no longer has this hash, is withheld.
"""


class Lock(Struct, frozen=True, kw_only=True):
    """A lock file's text, and how it differs from the policy's present one, as `server.tool`."""

    text: str
    pins: Pins
    added: list[str]
    changed: list[str]
    removed: list[str]

    @property
    def differs(self) -> bool:
        return bool(self.added or self.changed or self.removed)


def lock(policy: Policy, listings: Listings) -> Lock:
    """Pin what the servers listed. The caller saves `text` at `lock_path(policy file)`.

    Raises PolicyError if a server has no listing, since all its tools would be withheld.
    """
    pins: Pins = {}
    for server in sorted(policy.servers):
        if server not in listings:
            problem = "listed no tools, so nothing was locked; is the server up?"
            raise PolicyError(f"{policy.name}: {dotted(('servers', server))}: {problem}")
        hashes = {
            spec.name: digest
            for spec in reversed(listings[server])
            if spec.name.isprintable()
            and policy.rule(server, spec.name)
            and (digest := fingerprint(spec))
        }
        pins[server] = dict(sorted(hashes.items()))
    new, old = _by_call(pins), _by_call(policy.pins or {})
    return Lock(
        text=_HEADER + tomli_w.dumps({"version": LOCK_VERSION, "servers": pins}),
        pins=pins,
        added=sorted(new.keys() - old.keys()),
        changed=sorted(call for call in new.keys() & old.keys() if new[call] != old[call]),
        removed=sorted(old.keys() - new.keys()),
    )


def _by_call(pins: Pins) -> dict[str, str]:
    return {f"{server}.{tool}": each for server in pins for tool, each in pins[server].items()}

"""Warnings: what is valid in a policy, but is probably not what its author meant."""

import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from toolcell.contract import ToolSpec
from toolcell.policy.binding import parameters_of, withheld
from toolcell.policy.document import ServerTable
from toolcell.policy.errors import Key, dotted, quoted, suggest
from toolcell.policy.globs import example, is_literal
from toolcell.policy.lock import Listings
from toolcell.policy.model import CLIENT, Policy
from toolcell.policy.servers import credentials_in, is_cleartext, is_http_url

Found = Iterator[tuple[Key, str]]

_WRITE_VERB = re.compile(
    r"(?i:add|cancel|create|delete|drop|edit|insert|move|refund|remove|send|set|update|write)"
    r"(?![a-z])"
)


def review(policy: Policy, listings: Listings) -> list[str]:
    """Warnings, one line each. A server in `listings` is also compared with its real tools."""
    found = list(_vacuous_tests(policy))
    for server, table in policy.document.servers.items():
        own = [*_unguarded_writes(policy, server, table), *_lists(policy, server, table)]
        own += _credentials(table)
        if server in listings:
            names = {spec.name for spec in listings[server]}
            own += _unmatched(table, names, "that the server lists")
            own += _definitions(policy, server, listings[server])
        elif policy.pins is not None:
            own += _unmatched(table, policy.pins.get(server, {}), "in the lock file")
        found += [(("servers", server, *key), problem) for key, problem in own]
    return list(dict.fromkeys(f"{dotted(key)}: {problem}" for key, problem in found))


def _unguarded_writes(policy: Policy, server: str, table: ServerTable) -> Found:
    waivers = [glob for glob, each in table.tools.items() if each.approval is False]
    for glob in table.write:
        for waiver in waivers:
            name = example(glob, waiver)
            rule = policy.rule(server, name) if name else None
            if rule and not (rule.approval or rule.constraints or rule.max_calls or rule.quotas):
                what = quoted(waiver if is_literal(waiver) else glob)
                yield ("write",), f"{what} has no approval, argument rule, max_calls or quota"


def _lists(policy: Policy, server: str, table: ServerTable) -> Found:
    if not table.read and not table.write:
        yield (), "allows no tool; list some under read or write"
    for setting, globs in (("read", table.read), ("write", table.write)):
        for glob in globs:
            if re.search(r"[\s,|{^$]|\.\*$", glob):
                problem = "may match nothing; give one name or glob (*, ?, [abc]) in each item"
                yield (setting,), f"{quoted(glob)} {problem}"
    for glob in table.read:
        rule = policy.rule(server, example(glob, "*") or glob)
        if not rule or rule.access == "write" or rule.approval:
            continue
        if not glob.strip("*") and policy.pins is None:
            problem = "lets any tool that the server adds run as a read; run `toolcell lock`"
            yield ("read",), f"{quoted(glob)} {problem}"
        elif _WRITE_VERB.match(glob):
            yield ("read",), f"{quoted(glob)} is named like a write"


def _credentials(table: ServerTable) -> Found:
    for key in credentials_in(table):
        yield key, "seems to hold a credential; use ${NAME} and keep it in the environment"
    url = table.url or ""
    if table.headers and "${" not in url and is_http_url(url) and is_cleartext(url):
        yield ("url",), "headers cross the network unencrypted; use https://"


def _unmatched(table: ServerTable, names: Collection[str], where: str) -> Found:
    settings = {"read": table.read, "write": table.write, "unbound": table.unbound}
    for setting, globs in {**settings, "tools": tuple(table.tools)}.items():
        for glob in globs:
            if not any(fnmatchcase(name, glob) for name in names):
                yield (setting,), f"{quoted(glob)} matches no tool {where}{suggest(glob, names)}"


def _definitions(policy: Policy, server: str, specs: Sequence[ToolSpec]) -> Found:
    unlocked = replace(policy, pins=None)
    for spec in specs:
        rule = policy.rule(server, spec.name)
        if rule is None:
            continue
        name = quoted(spec.name)
        if reason := withheld(unlocked, server, spec) or withheld(policy, server, spec):
            yield (), f"{name} is withheld: {reason}"
        hints = spec.annotations
        read_only = hints.get("readOnlyHint", hints.get("destructiveHint") is not True)
        if rule.access == "read" and read_only is False:
            yield ("read",), f"the server says that {name} is not read-only"
        parameters = parameters_of(spec)
        for argument in (each.argument for each in rule.constraints):
            if argument not in parameters:
                problem = f"{name} has no parameter {quoted(argument)} to constrain"
                yield ("tools",), problem + suggest(argument, parameters)


def _vacuous_tests(policy: Policy) -> Found:
    for index, case in enumerate(policy.tests):
        server = case.call.partition(".")[0]
        if case.expect == "deny" and server != CLIENT and server not in policy.servers:
            problem = f"passes only because there is no server {quoted(server)}"
            yield ("tests", index), problem + suggest(server, policy.servers)

"""The decision on one call."""

from collections.abc import Mapping, Set
from typing import Any

from msgspec import Struct

from toolcell.contract import Mode
from toolcell.policy.binding import lookalike
from toolcell.policy.document import Action
from toolcell.policy.globs import matches_call
from toolcell.policy.model import Policy
from toolcell.policy.rules import Rule


class Verdict(Struct, frozen=True):
    """`reason` names the rule, and holds none of the call's values."""

    action: Action
    reason: str = ""
    user_may_confirm: bool = False


_ALLOW = Verdict("allow")


def _broken_constraint(rule: Rule, arguments: Mapping[str, Any]) -> str | None:
    if not rule.constraints:
        return None
    unchecked = arguments.keys() - {each.argument for each in rule.constraints}
    for constraint in rule.constraints:
        name = constraint.argument
        if name not in arguments:
            return f"{constraint.label}: must be given, since the policy constrains it"
        if lookalike(name, unchecked):
            return f"{constraint.label}: is also given under another spelling"
        if problem := constraint.problem(arguments[name]):
            return f"{constraint.label}: {problem}"
    return None


def decide(
    policy: Policy,
    rule: Rule,
    arguments: Mapping[str, Any],
    *,
    mode: Mode,
    counts: Mapping[str, int],
    sources: Set[str],
) -> Verdict:
    """Allow a call, hold it for approval, or deny it. Quotas are the store's to count.

    `arguments` are the bound ones, `counts` the run's earlier calls by `Rule.counters`, and
    `sources` the `from` globs that were already hit.
    """
    if rule.access == "write" and mode not in ("write", "dry_run"):
        return Verdict("deny", f"{rule.server}.{rule.tool} is a write, and the mode is read")
    if broken := _broken_constraint(rule, arguments):
        return Verdict("deny", broken)
    for label, most in rule.max_calls.items():
        if counts.get(label, 0) >= most:
            return Verdict("deny", f"{label}.max_calls: at most {most} in one run")

    held = None
    for number, flow in enumerate(policy.flows, 1):
        if flow.source in sources and matches_call(flow.to, rule.server, rule.tool):
            outcome = "is denied" if flow.action == "deny" else "needs approval"
            reason = f"flows[{number}]: {flow.to} {outcome} once {flow.source} was called"
            if flow.action == "deny":
                return Verdict("deny", reason)
            held = held or Verdict("approve", reason)
    if held:
        return held
    if rule.approval:
        reason = f"{rule.server}.{rule.tool} needs approval"
        return Verdict("approve", reason, user_may_confirm=rule.approval == "user")
    return _ALLOW

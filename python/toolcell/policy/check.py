"""`toolcell check`: run a policy's `[[tests]]`, with no server and no secret."""

import os
from collections import Counter

from msgspec import Struct

from toolcell.contract import Grant, ToolSpec
from toolcell.policy.binding import bind
from toolcell.policy.decision import Verdict, decide
from toolcell.policy.document import Case
from toolcell.policy.errors import Denied, quoted
from toolcell.policy.loading import load_policy
from toolcell.policy.lock import Listings
from toolcell.policy.model import Policy
from toolcell.policy.review import review
from toolcell.policy.rules import Rule


class Report(Struct, frozen=True, kw_only=True):
    """What checking found. Each failure and warning is one line that starts with a key."""

    passed: int
    failures: list[str]
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return not self.failures


def check_file(path: str | os.PathLike[str]) -> Report:
    """Load a policy without its secrets, and check it. Raises PolicyError if it does not load."""
    return check(load_policy(path, secrets=False))


def check(policy: Policy, listings: Listings | None = None) -> Report:
    """Run the tests and gather warnings; more of them if the servers' `listings` are at hand."""
    failures = [
        f"tests[{number}]: {quoted(case.call)} {problem}"
        for number, case in enumerate(policy.tests, 1)
        if (problem := _failure(policy, case))
    ]
    passed = len(policy.tests) - len(failures)
    if policy.skills and not os.path.isdir(policy.skills):
        failures.append(f"skills: there is no folder {quoted(policy.document.skills or '')}")
    return Report(passed=passed, failures=failures, warnings=review(policy, listings or {}))


def _rule(policy: Policy, call: str) -> Rule | None:
    server, _, tool = call.partition(".")
    return policy.rule(server, tool)


def _failure(policy: Policy, case: Case) -> str | None:
    earlier = []
    for call in case.after:
        if (rule := _rule(policy, call)) is None:
            return f"cannot come after {quoted(call)}, which is not listed"
        earlier.append(rule)
    verdict = _verdict(policy, case, earlier)
    if verdict.action != case.expect:
        why = f" ({verdict.reason})" if verdict.reason else ""
        return f"expected {case.expect}, got {verdict.action}{why}"
    if case.reason and case.reason not in verdict.reason:
        return f"expected a reason with {quoted(case.reason)}, got ({verdict.reason})"
    return None


def _grant(case: Case, sources: list[str]) -> Grant:
    if case.grant:
        return Grant(tenant=case.grant.tenant, subject=case.grant.subject, claims=case.grant.claims)
    claims = {source.removeprefix("claims."): "test" for source in sources}
    return Grant(tenant="test", subject="test", claims=claims)


def _verdict(policy: Policy, case: Case, earlier: list[Rule]) -> Verdict:
    """The broker's steps, on a tool that is taken to have every parameter that the call uses."""
    rule = _rule(policy, case.call)
    if rule is None:
        return Verdict("deny", "the tool is not listed under read or write")
    server = policy.servers.get(rule.server)
    sources = [*rule.bind_arguments.values(), *(server.bind_headers.values() if server else ())]
    parameters = () if rule.unbound else rule.bind_arguments
    spec = ToolSpec(name=rule.tool, input_schema={"properties": {each: {} for each in parameters}})
    grant = _grant(case, sources)
    try:
        bound = bind(policy, rule, spec, case.arguments, grant=grant, session="test", key="test")
    except Denied as refusal:
        return Verdict("deny", str(refusal))
    verdict = decide(
        policy,
        rule,
        bound.arguments,
        mode=case.mode,
        counts=Counter(label for each in earlier for label in each.counters),
        sources={glob for each in earlier for glob in policy.flow_sources(each.server, each.tool)},
    )
    for quota in rule.quotas if verdict.action != "deny" else ():
        if sum(quota in each.quotas for each in earlier) >= quota.count:
            return Verdict("deny", f"the quota of {quota.text} on {quota.name} is used up")
    return verdict

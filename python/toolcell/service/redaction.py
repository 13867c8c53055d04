"""What a record and a response leave out."""

from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from toolcell.contract import Grant, Request, Result
from toolcell.policy import HIDDEN, Policy

# A shorter value would match in ordinary text.
_SHORTEST = 4


def _scrubber(secrets: Collection[str]) -> Callable[[Any], Any] | None:
    # A script spells a value with escapes, and so does the JSON that it prints.
    forms = {form for s in secrets if len(s) >= _SHORTEST for form in (s, repr(s)[1:-1])}
    if not forms:
        return None
    longest_first = sorted(forms, key=len, reverse=True)

    def scrub(value: Any) -> Any:
        if isinstance(value, str):
            for form in longest_first:
                value = value.replace(form, HIDDEN)
            return value
        if isinstance(value, dict):
            return {scrub(key): scrub(item) for key, item in value.items()}
        return [scrub(item) for item in value] if isinstance(value, list | tuple) else value

    return scrub


def for_record(
    request: Request, result: Result, policy: Policy, hidden: Collection[str]
) -> tuple[Request, Result]:
    """Without the redacted arguments' values and the servers' credentials, wherever they occur."""
    secrets = [*hidden, *policy.secrets]
    if request.inputs:
        inputs, more = policy.redacted(request.inputs)
        request, secrets = replace(request, inputs=inputs), secrets + more
    if not (scrub := _scrubber(secrets)):
        return request, result
    error = result.error
    return replace(request, code=scrub(request.code), inputs=scrub(request.inputs)), replace(
        result,
        stdout=scrub(result.stdout),
        stderr=scrub(result.stderr),
        result=scrub(result.result),
        error=error and replace(error, message=scrub(error.message), hint=scrub(error.hint)),
        warnings=[replace(one, message=scrub(one.message)) for one in result.warnings],
        calls=[
            replace(call, arguments=scrub(call.arguments), reason=scrub(call.reason))
            for call in result.calls
        ],
    )


def for_reader(result: Result, grant: Grant, policy: Policy | None, *, own: bool) -> Result:
    """Only whoever must decide on a waiting call sees its arguments unredacted."""
    if not result.pending or "approve" in grant.scopes:
        return result
    pending = [
        call
        if own and (call.reason == "client" or call.user_may_confirm)
        else replace(call, arguments=policy.redacted(call.arguments)[0] if policy else {})
        for call in result.pending
    ]
    return replace(result, pending=pending)


def for_response(result: Result) -> Result:
    """The caller wrote the arguments, so only those of planned writes come back."""
    if not result.calls:
        return result
    calls = [c if c.status == "planned" else replace(c, arguments=None) for c in result.calls]
    return replace(result, calls=calls)

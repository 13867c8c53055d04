"""What a record and a response leave out."""

from collections.abc import Set

from msgspec.structs import replace

from toolcell.broker.scrubbing import given_secrets, scrub
from toolcell.contract import Grant, Request, Result
from toolcell.policy import Policy


def for_record(
    request: Request, result: Result, policy: Policy, hidden: Set[str]
) -> tuple[Request, Result]:
    """Without secrets in the script, its inputs or its output.

    A script chooses `hidden`, so that never applies to the calls: it could erase what it did.
    """
    given = given_secrets(policy, request.inputs)
    secrets = given | hidden
    if request.inputs:
        request = replace(request, inputs=policy.redacted(request.inputs)[0])
    if not secrets:
        return request, result
    error = result.error
    code, inputs, stdout, stderr, value, words, warnings = scrub(
        [
            request.code,
            request.inputs,
            result.stdout,
            result.stderr,
            result.result,
            error and [error.message, error.hint],
            [notice.message for notice in result.warnings],
        ],
        secrets,
    )
    return replace(request, code=code, inputs=inputs), replace(
        result,
        stdout=stdout,
        stderr=stderr,
        result=value,
        calls=[
            replace(call, reason=call.reason and scrub(call.reason, given)) for call in result.calls
        ],
        error=error and replace(error, message=words[0], hint=words[1]),
        warnings=[
            replace(notice, message=message)
            for notice, message in zip(result.warnings, warnings, strict=True)
        ],
    )


def for_reader(result: Result, grant: Grant, *, own: bool) -> Result:
    """Only whoever must decide on a waiting call sees its arguments unredacted."""
    if not result.pending or "approve" in grant.scopes:
        return result
    recorded = {call.call_id: call.arguments for call in result.calls}
    pending = [
        call
        if own and (call.reason == "client" or call.user_may_confirm)
        else replace(call, arguments=recorded.get(call.call_id) or {})
        for call in result.pending
    ]
    return replace(result, pending=pending)


def for_response(result: Result, grant: Grant, *, own: bool) -> Result:
    """The caller wrote the arguments, so only those of planned writes come back."""
    if not result.calls:
        return result
    calls = [c if c.status == "planned" else replace(c, arguments=None) for c in result.calls]
    return replace(for_reader(result, grant, own=own), calls=calls)

"""Checks a request, and fills in what it left to the service."""

import random
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from toolcell.catalog import BadSchema, Catalog
from toolcell.catalog.schemas import compile_schema
from toolcell.contract import (
    MAX_INPUTS,
    MAX_NESTING,
    MAX_SCRIPT,
    Mode,
    Refused,
    Request,
    nests_deeper,
)
from toolcell.limits import BadLimit, Limits, lower_limits, show_size
from toolcell.policy import Policy

# CPython's clock holds 64 bits of nanoseconds.
_YEARS = range(1970, 2201)
_CHECKED = {
    field.name: field.type
    for field in msgspec.structs.fields(Request)
    if field.name in ("engine", "session", "seed")
}
_seeds = random.SystemRandom()


def _check_json(value: object, field: str, most: int) -> None:
    if not isinstance(value, str) and nests_deeper(value, MAX_NESTING):
        raise Refused(400, f"is nested deeper than {MAX_NESTING} levels", field=field)
    try:
        size = len(value.encode() if isinstance(value, str) else msgspec.json.encode(value))
    except (TypeError, ValueError) as error:
        raise Refused(400, f"is not JSON: {error}", field=field) from None
    if size > most:
        raise Refused(413, f"is larger than {show_size(most)}", field=field)


def code_of(request: Request, catalog: Catalog) -> str:
    """The script that a request runs. Raises Refused."""
    if request.inputs:
        _check_json(request.inputs, "inputs", MAX_INPUTS)
    if request.skill is None:
        if request.code is None:
            raise Refused(400, "is required, unless there is a skill", field="code")
        _check_json(request.code, "code", MAX_SCRIPT)
        return request.code
    if request.code is not None:
        raise Refused(400, "cannot be given together with code", field="skill")
    if (skill := catalog.skills.get(request.skill)) is None:
        known = ", ".join(catalog.skills) or "none"
        raise Refused(400, f"is not one of this policy's skills ({known})", field="skill")
    inputs = msgspec.to_builtins(request.inputs)
    if problem := compile_schema(skill.input_schema).problem(inputs):
        raise Refused(400, problem, field="inputs")
    return f"skills.{skill.name}(**inputs)"


def limits_of(request: Request, policy: Policy) -> Limits:
    """Raises Refused."""
    try:
        return lower_limits(policy.limits, request.limits) if request.limits else policy.limits
    except BadLimit as error:
        raise Refused(400, str(error), field=f"limits.{error.key[:40]}") from None


def complete(request: Request, policy: Policy, mode: Mode) -> Request:
    """The request with its policy, engine, mode, seed and clock. Raises Refused."""
    for field, kind in _CHECKED.items():  # A Request that was made in Python has had no checks.
        try:
            if (value := getattr(request, field)) is not None:
                msgspec.convert(value, kind)
        except ValueError as error:
            raise Refused(400, str(error), field=field) from None
    now = request.now or datetime.now(UTC)
    if now.tzinfo is None or now.year not in _YEARS or now.timestamp() < 0:
        raise Refused(400, "must have a time zone, and be from 1970 to 2200", field="now")
    if request.output_schema is not None:
        _check_json(request.output_schema, "output_schema", MAX_SCRIPT)
        try:
            compile_schema(request.output_schema)
        except BadSchema as error:
            raise Refused(400, str(error), field="output_schema") from None
    return replace(
        request,
        policy=policy.name,
        engine=request.engine or policy.engine,
        mode=mode,
        # 53 bits, so that a JavaScript client can send it back unchanged.
        seed=_seeds.getrandbits(53) if request.seed is None else request.seed,
        now=now,
    )

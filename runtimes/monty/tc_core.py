"""The calls to the host, and the end of a script."""

import json


class Host:
    """What the program's header fills in. A module cannot see the script's globals."""

    ask = None
    output = 0
    inputs = None
    skills = None
    endings = None


host = Host()
host.endings = []


def stop(kind, message):
    """End the run. The host never resumes the script, so nothing can catch this."""
    host.ask("stop", kind, message)


def encode(value):
    """JSON text for a result or for arguments. Raises TypeError."""
    try:
        return json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError):
        from tc_values import convert

        return convert(value)


def finish(value):
    """The script's result as JSON text, None for no value, or False if it is too long."""
    if type(value).__name__ in ("coroutine", "Task"):
        from tc_asyncio import run

        value = run(value)
    for ending in host.endings:
        ending()
    if value is None:
        return None
    try:
        text = encode(value)
    except TypeError as error:
        stop("contract", f"The result cannot be returned: {error}"[:300])
    return text if len(text) <= host.output else False

"""Runs one job, from source to outcome."""

import asyncio
import builtins
import gc
import inspect
import json
import sys
import time
import warnings
from types import CodeType, CoroutineType, ModuleType
from typing import Any

from _cell import ambient, calls, loop, names, report
from _cell.compiling import RESULT, Return, compile_script
from _cell.values import NotJson, sendable, to_json

_decode = json.JSONDecoder().raw_decode
_encode = json.JSONEncoder(separators=(",", ":")).encode

_REHEARSAL = json.dumps(
    {
        "code": "x = [{'a': 1}, 2.5]\nprint(x[0]['a'] + 1, f'{x}')\nlen(x)",
        "source": None,
        "seed": 0,
        "inputs": {},
        "servers": [],
        "tools": [],
        "skills": {},
        "output": 100,
    }
)


def _finish(value: Any) -> Any:
    """`_tc_finish`: run a coroutine that the script forgot to await."""
    return loop.run(value) if type(value) is CoroutineType else value


def _never_awaited(coroutine: CoroutineType[Any, Any, Any]) -> None:
    if coroutine.cr_code.co_filename in report.sources:
        message = f"{coroutine.__name__}() was called but never awaited, so it did not run."
        report.warn("never_awaited", message)


def install() -> None:
    ambient.install()
    loop.install()
    names.install()
    time.sleep = calls.sleep
    sys.argv = [calls.SCRIPT]
    builtins._tc_Return, builtins._tc_finish = Return, _finish
    warnings._warn_unawaited_coroutine = _never_awaited
    # A script is compiled twice, and its reader cannot act on "invalid escape sequence".
    warnings.simplefilter("ignore", SyntaxWarning)


def _execute(code: CodeType, module: ModuleType) -> Any:
    scope = vars(module)
    sys.modules[module.__name__] = module
    try:
        _finish(eval(code, scope))
        return scope.get(RESULT)
    except Return as returned:
        return returned.args[0]
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
        return None


def _load_skill(name: str, code: str, source: str) -> None:
    filename = f"<skill {name}>"
    report.sources[filename] = source
    module = ModuleType(f"skills.{name}")
    _execute(compile_script(code, filename), module)
    function = getattr(module, name)
    if inspect.iscoroutinefunction(function):
        names.bind_skill(name, lambda *args, **kwargs: loop.run(function(*args, **kwargs)))
    else:
        names.bind_skill(name, function)


def _compile(code: str, source: str) -> CodeType:
    try:
        return compile_script(code, calls.SCRIPT)
    except SyntaxError:
        compile_script(source, calls.SCRIPT)  # Its error speaks of what the author wrote.
        raise


def _tidy(source: str) -> None:
    if "async" in source:
        loop.cancel_leftovers(set())
        for thing in gc.get_objects():
            if type(thing) is CoroutineType and inspect.getcoroutinestate(thing) == "CORO_CREATED":
                _never_awaited(thing)


def _outcome(job: dict[str, Any]) -> dict[str, Any]:
    source = report.sources[calls.SCRIPT] = job["source"] or job["code"]
    try:
        code = _compile(job["code"], source)
    except (SyntaxError, MemoryError, RecursionError) as error:
        return {"failure": report.syntax_failure(error)}

    main = ModuleType("__main__")
    spare = bytes(16_384)  # Room in which to report a MemoryError.
    try:
        for name, (skill_code, skill_source) in job["skills"].items():
            _load_skill(name, skill_code, skill_source)
        value = _execute(code, main)
        if isinstance(value, CoroutineType | asyncio.Future):
            value = loop.run(value)
        try:
            result = None if value is None else sendable(to_json(value))
        except NotJson as error:
            message = f"The script's result cannot be returned: {error}."
            return {"failure": {"kind": "contract", "message": sendable(message[:500])}}
        _tidy(source)
    except BaseException as error:
        del spare
        if isinstance(error, MemoryError):
            vars(main).clear()
        # Calls that the host has not heard of yet are listed, but not made.
        calls.wire.cancels += [call["id"] for call in calls.wire.starts]
        return {"failure": report.failure(error)}
    # One character over is enough for the host to see that it does not fit.
    return {"result": result and result[: job["output"] + 1]}


def run(text: str) -> str:
    job = _decode(text)[0]
    ambient.seed(job["seed"])
    names.bind(job["inputs"], job["servers"], job["tools"])
    outcome = _outcome(job)
    calls.flush()
    outcome["warnings"] = report.notices
    return _encode(outcome)


def rehearse() -> None:
    """Take the common path once, with nothing connected."""
    run(_REHEARSAL)

"""Exception classes, which Monty cannot subclass, and the guard on every `except`.

An instance of such a class is a plain object. It travels in a native `Exception` whose message
ends with its class, line and number, and each handler swaps the two back.
"""

from tc_core import host

MARK = "\x1f\u2063"
IN_FLIGHT = 4096
SUSPECT = (AttributeError, ImportError, NameError, RuntimeError, TypeError)


class Raised:
    _tc_native = Exception
    args = ()
    __cause__ = None

    def __init__(self, *args):
        self.args = args

    def __str__(self):
        if len(self.args) == 1:
            return (repr if self._tc_native is KeyError else str)(self.args[0])
        return str(self.args) if self.args else ""

    def __repr__(self):
        return f"{type(self).__name__}({', '.join([repr(arg) for arg in self.args])})"


class ToolError(Raised):
    retry_after = None

    def __init__(self, *args):
        self.args = args
        self.message = str(self)


class ToolDenied(ToolError):
    pass


class State:
    count = 0
    latest = None


state = State()
travelling = {}
stand_ins = {}
cleared = set()
doubts = []


def _is_native(kind):
    return isinstance(kind, type) and issubclass(kind, BaseException)


def base(kind):
    """A class that can be subclassed in place of a builtin exception."""
    if not _is_native(kind):
        return kind
    if kind.__name__ not in stand_ins:
        stand_ins[kind.__name__] = type(kind.__name__, (Raised,), {"_tc_native": kind})
    return stand_ins[kind.__name__]


Timeout = TimeoutError
IOError = EnvironmentError = OSError
ConnectionError = type("ConnectionError", (base(OSError),), {})
StopAsyncIteration = type("StopAsyncIteration", (Raised,), {})
CancelledError = type("CancelledError", (base(BaseException),), {})


def maker(kind):
    """Monty's own exceptions take one string at most."""

    def make(*args, **kwargs):
        if _is_native(kind) and (not args or (len(args) == 1 and isinstance(args[0], str))):
            return _mark_as_own(kind(*args, **kwargs))
        error = base(kind)(*args, **kwargs)
        if isinstance(error, Raised) and not error.args:
            error.args = args
        return error

    return make


def _mark_as_own(error):
    """Keep an error that the script made from being taken for a gap in Monty."""
    report = (type(error).__name__, str(error)[:300])
    if isinstance(error, SUSPECT) and report not in cleared:
        cleared.add(report)
        try:  # noqa: SIM105
            host.ask("made", *report)
        except (NotImplementedError, RecursionError):
            pass  # Inside a builtin's callback the host is out of reach.
    return error


def raising(error, line=None):
    if isinstance(error, type) and issubclass(error, Raised):
        error = error()
    state.latest = None
    if not isinstance(error, Raised):
        return error
    state.latest = error
    state.count += 1
    travelling[state.count] = error
    travelling.pop(state.count - IN_FLIGHT, None)
    return Exception(MARK.join([str(error), type(error).__name__, str(line), str(state.count)]))


def cause(error):
    if state.latest is not None:
        state.latest.__cause__ = error
    return raising(error)


def tool_error(name, message, line, retry_after=None):
    error = ToolDenied(message) if name == "ToolDenied" else ToolError(message)
    error.retry_after = retry_after
    return raising(error, line)


def leave(code=None):
    """`sys.exit`."""
    error = base(SystemExit)() if code is None else base(SystemExit)(code)
    error.code = code
    raise raising(error)


def arrived(error):
    """The object that the script raised."""
    if type(error) is Exception and MARK in str(error):
        return travelling.get(int(str(error).rsplit(MARK, 1)[1]), error)
    return error


def current():
    try:
        raise
    except BaseException as error:
        return arrived(error)


def matches(error, kind):
    """`isinstance`."""
    if isinstance(error, kind):
        return True
    if not isinstance(error, Raised):
        return False
    for one in kind if isinstance(kind, tuple) else (kind,):
        if _is_native(one) and issubclass(error._tc_native, one):
            return True
    return False


def _settle():
    while doubts:
        host.direct("caught", *doubts[-1])
        doubts.pop()


def _ask_once_settled(*request):
    _settle()
    return host.direct(*request)


def guard(error):
    """Let the host end the run if this error is a gap in Monty, or its stack limit."""
    if not isinstance(error, SUSPECT):
        return
    report = (type(error).__name__, str(error)[:300])
    if report in cleared:
        return
    cleared.add(report)
    doubts.append(report)
    try:
        _settle()
    except (NotImplementedError, RecursionError):
        # Inside a builtin's callback the host is out of reach: tell it before anything else.
        host.ask = _ask_once_settled


host.direct = host.ask
host.endings.append(_settle)


def hit(kind):
    """What an `except` clause names: everything if `kind` matches, else nothing."""
    error = current()
    if not matches(error, kind):
        return ()
    guard(error)
    return (BaseException,)


def _warn_of_key():
    message = "On Monty, a KeyError holds its key as a string, also where the key was a number."
    host.ask("warn", "engine_difference", message)


def bind(error):
    """What an `except ... as name` clause names, once the name is set."""
    if type(error) is KeyError and error.args and _warn_of_key not in host.endings:
        key = error.args[0]
        if key in ("None", "True", "False") or key.lstrip("-(")[:1].isdigit() or key[:2] == "('":
            host.endings.append(_warn_of_key)
    return (BaseException,)


class Managed:
    """Shows a script's own `__exit__` the object that was raised."""

    def __init__(self, inner):
        self.inner = inner

    def __enter__(self):
        return self.inner.__enter__()

    def __exit__(self, kind, error, traceback):
        if error is None:
            return self.inner.__exit__(None, None, None)
        error = arrived(error)
        guard(error)
        return self.inner.__exit__(type(error), error, traceback)


def managed(inner):
    return Managed(inner) if hasattr(type(inner), "__exit__") else inner

"""How a call can fail, sorted by what is known about its effect.

Inside this package a message is a predicate, such as "closed the connection". It gets its
subject, the server's name, on the way out.
"""


class UpstreamError(Exception):
    """A call got no usable reply. The message names the server and holds no credential."""


class NotSent(UpstreamError):
    """The tool certainly did not run: the call never left, or was refused at the door."""


class Unanswered(UpstreamError):
    """The call may have arrived, and the tool may have run."""


class TooLarge(UpstreamError):
    """The server answered, with more than the caller allows."""


class Unreachable(NotSent):
    """The connection was already gone. A new one may work."""


class Misunderstood(NotSent):
    """The server could not place the request. It may be another version of itself by now."""


class Broken(Unanswered):
    """The connection went while the call was on it. A new one may work."""

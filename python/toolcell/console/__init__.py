"""The web console: static files that call the HTTP API from the browser."""

from toolcell.console.files import mount

__all__ = ["mount"]

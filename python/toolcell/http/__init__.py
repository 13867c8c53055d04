"""The HTTP service: every face on one port, behind one guard."""

from toolcell.http.app import create_app
from toolcell.http.options import ServeOptions
from toolcell.http.server import listening, serve

__all__ = ["ServeOptions", "create_app", "listening", "serve"]

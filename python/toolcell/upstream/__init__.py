"""Clients for the MCP servers that a policy names."""

from toolcell.masking import mask
from toolcell.upstream.errors import NotSent, TooLarge, Unanswered, UpstreamError
from toolcell.upstream.results import Reply, decode_text
from toolcell.upstream.upstreams import Upstreams

__all__ = [
    "NotSent",
    "Reply",
    "TooLarge",
    "Unanswered",
    "UpstreamError",
    "Upstreams",
    "decode_text",
    "mask",
]

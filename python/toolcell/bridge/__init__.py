"""An OpenAI-compatible endpoint that gives the model behind it code execution."""

from toolcell.bridge.options import BridgeOptions
from toolcell.bridge.routes import mount

__all__ = ["BridgeOptions", "mount"]

"""An OpenAI-compatible endpoint that gives the model behind it code execution."""

from toolcell.bridge.conversation import Bridge
from toolcell.bridge.errors import ChatError
from toolcell.bridge.options import BridgeOptions
from toolcell.bridge.routes import mount
from toolcell.bridge.steps import Accounting, Answer, ModelText, RunResult, ScriptStarted, Step

__all__ = [
    "Accounting",
    "Answer",
    "Bridge",
    "BridgeOptions",
    "ChatError",
    "ModelText",
    "RunResult",
    "ScriptStarted",
    "Step",
    "mount",
]

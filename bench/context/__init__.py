"""Context used by direct tool calls and by code execution, in scripted conversations."""

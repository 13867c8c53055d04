"""Run a script in a sandbox, against the MCP tools that a policy allows."""

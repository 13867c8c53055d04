"""Real MCP servers, installed into a cache folder and asked only for their lists of tools."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import tomli_w

from toolcell.cli.local import list_tools
from toolcell.contract import ToolSpec
from toolcell.policy import parse_policy
from toolcell.record import digest

Listings = dict[str, list[ToolSpec]]

NPM = {
    "@modelcontextprotocol/server-filesystem": "2026.8.31",
    "@modelcontextprotocol/server-github": "2025.4.8",
    "@modelcontextprotocol/server-google-maps": "0.6.2",
    "@modelcontextprotocol/server-memory": "2026.8.31",
    "@modelcontextprotocol/server-slack": "2025.4.25",
    "@notionhq/notion-mcp-server": "2.5.2",
    "@playwright/mcp": "0.0.86",
}
PYPI = {"mcp-server-git": "2026.10.19", "mcp-server-time": "2026.10.19"}
# These servers do not start without a token. No tool is called, so none is ever used.
TOKENS = {"maps": ["GOOGLE_MAPS_API_KEY"], "slack": ["SLACK_BOT_TOKEN", "SLACK_TEAM_ID"]}


def _install(folder: Path) -> dict[str, list[str]]:
    """Each server's command line."""
    (folder / "package.json").write_text(json.dumps({"private": True, "dependencies": NPM}))
    npm = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--silent"]
    subprocess.run(npm, cwd=folder, check=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    node, python = folder / "node_modules/.bin", folder / "venv/bin"
    pins = [f"{name}=={version}" for name, version in PYPI.items()]
    subprocess.run([python / "pip", "install", "--quiet", *pins], check=True)
    (folder / "empty").mkdir(exist_ok=True)
    return {
        "browser": [f"{node}/playwright-mcp", "--headless"],
        "files": [f"{node}/mcp-server-filesystem", f"{folder}/empty"],
        "git": [f"{python}/mcp-server-git"],
        "github": [f"{node}/mcp-server-github"],
        "maps": [f"{node}/mcp-server-google-maps"],
        "memory": [f"{node}/mcp-server-memory"],
        "notion": [f"{node}/notion-mcp-server"],
        "slack": [f"{node}/mcp-server-slack"],
        "time": [f"{python}/mcp-server-time", "--local-timezone", "UTC"],
    }


def real_listings(cache: Path) -> Listings:
    """Every server's tools. They are kept in `cache`, until a version changes."""
    saved = cache / f"tools-{digest(NPM, PYPI)[:12]}.json"
    if not saved.exists():
        cache.mkdir(parents=True, exist_ok=True)
        servers = {
            name: {
                "command": command,
                "cwd": str(cache),
                "env": dict.fromkeys(TOKENS.get(name, ()), "made-up-token"),
                "read": ["*"],
            }
            for name, command in _install(cache).items()
        }
        listed = list_tools(parse_policy(tomli_w.dumps({"version": 1, "servers": servers})))
        if missing := servers.keys() - listed.keys():
            sys.exit(f"Could not list the tools of {', '.join(sorted(missing))}.")
        saved.write_bytes(msgspec.json.encode(dict(listed)))
    return msgspec.json.decode(saved.read_bytes(), type=Listings)

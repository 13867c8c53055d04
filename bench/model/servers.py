"""The four servers that the questions are about. Two are this project's, and two are public."""

import json
import os
import subprocess
import sys
from pathlib import Path

from msgspec import Struct

OPEN_ORDERS = 5000
COMMITS = [
    ("ci-bot", "2026-01-05", "README.md", "A small shop.\n", "Add a readme"),
    ("web-team", "2026-01-19", "cart.py", "MAX_ITEMS = 40\n", "Add the cart"),
    ("pay-team", "2026-02-02", "tax.py", "RATE = 0.19\n", "Charge sales tax"),
    ("web-team", "2026-02-23", "VERSION", "2.7.4\n", "Note the version"),
    ("web-team", "2026-03-09", "cart.py", "MAX_ITEMS = 65\n", "Allow larger carts"),
    ("ops-team", "2026-04-14", "port.txt", "8443\n", "Move to another port"),
]


class Server(Struct, frozen=True):
    """`earlier_use` is a script that stands for the service's past runs, with no model."""

    arguments: list[str]
    read: list[str]
    write: list[str] = []
    system: str = "You are a helpful assistant."
    earlier_use: str = "pass"


SERVERS = {
    "orders": Server(
        ["-m", "toolcell.demo.orders", "--rows", str(OPEN_ORDERS)],
        read=["search", "list_orders", "get_order"],
        write=["refund"],
        earlier_use="search(); list_orders(); get_order('ord_000001')",
    ),
    "helpdesk": Server([str(Path(__file__).with_name("helpdesk.py"))], read=["*"]),
    "time": Server(["-m", "mcp_server_time", "--local-timezone", "UTC"], read=["*"]),
    "git": Server(
        ["-m", "mcp_server_git"],
        read=["git_status", "git_diff_unstaged", "git_log", "git_show", "git_branch"],
        system='You are a helpful assistant. The repository is at the path "shop".',
        earlier_use="git_status('shop'); git_diff_unstaged('shop'); git_log('shop')\n"
        "git_show('shop', 'HEAD'); git_branch('shop', 'local')",
    ),
}


def policy_text(name: str, folder: Path) -> str:
    """A policy with this server alone, which runs in `folder`."""
    server = SERVERS[name]
    keys = {
        "command": [sys.executable, *server.arguments],
        "cwd": str(folder),
        "read": server.read,
        "write": server.write,
    }
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    return "\n".join(["version = 1", f"[servers.{name}]", *lines, ""])


def make_repository(folder: Path) -> None:
    """The repository `shop`, with the same hashes every time."""
    (shop := folder / "shop").mkdir()

    def git(*arguments: str, author: str = "", day: str = "") -> None:
        identity = {"NAME": author, "EMAIL": f"{author}@example.com", "DATE": f"{day}T09:00:00Z"}
        env = {
            f"GIT_{role}_{k}": v for role in ("AUTHOR", "COMMITTER") for k, v in identity.items()
        }
        plain = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        subprocess.run(["git", *arguments], cwd=shop, env=plain | (env if day else {}), check=True)

    git("init", "--quiet", "--initial-branch", "trunk")
    for author, day, name, text, message in COMMITS:
        (shop / name).write_text(text)
        git("add", name)
        git("commit", "--quiet", "--message", message, author=author, day=day)
    git("branch", "gift-cards")
    git("branch", "dark-mode")
    (shop / "tax.py").write_text("RATE = 0.21\n")
    (shop / "notes.txt").write_text("Not tracked.\n")

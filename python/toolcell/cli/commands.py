"""The `toolcell` command, and the list of its subcommands."""

import importlib
from typing import Any

import click

from toolcell.cli.failures import explained

# Under each heading of --help, the commands and the modules that hold them.
_SECTIONS = {
    "Run scripts": {"demo": "demo", "run": "run", "ask": "ask", "serve": "serve", "build": "build"},
    "Policies and grants": {
        "init": "init",
        "check": "policies",
        "lock": "policies",
        "tools": "policies",
        "token": "grants",
    },
    "Records": {
        **dict.fromkeys(("runs", "show", "replay"), "records"),
        **dict.fromkeys(("approve", "deny", "apply", "cancel"), "decisions"),
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For an unknown name all are loaded, so that click can suggest the nearest.
        for name in [cmd_name] if cmd_name in _MODULES else _MODULES:
            module = importlib.import_module(f"toolcell.cli.{_MODULES[name]}")
            self.add_command(getattr(module, name))
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in _SECTIONS.items():
            found = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(heading):
                formatter.write_dl([(f"{c.name:7}", c.get_short_help_str(68)) for c in found])

    def invoke(self, ctx: click.Context) -> Any:
        with explained():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="toolcell", message="%(prog)s %(version)s")
def toolcell() -> None:
    """Run a model's Python script in a sandbox, against the MCP tools that a policy allows.

    New here? `toolcell demo` needs no set-up.
    """

"""`python -m tests.public_api.surface > tests/public_api/VERSION.json` lists what a release offers.

Run it with that release installed. The list never changes afterwards.
"""

import importlib
import inspect
import json
import pkgutil

import click

import toolcell
from toolcell.cli import toolcell as program
from toolcell.http import ServeOptions, create_app

# The docs name this too.
DOCUMENTED = ["toolcell.grants:issue"]
# No program could use these names alone.
INTERNAL = {"toolcell.broker"}
PROTOCOLS = {"__aenter__", "__aexit__", "__enter__", "__exit__", "__iter__", "__len__"}


def parameters(value) -> str | None:
    """As `async a, b=, *, c=`, where `=` marks a default. None if it is not ours to call."""
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        return None
    if getattr(value, "_is_protocol", False):
        return None
    try:
        found = inspect.signature(value).parameters.values()
    except ValueError:  # A class with a built-in constructor.
        return None
    words = []
    for each in found:
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        name = {each.VAR_POSITIONAL: "*args", each.VAR_KEYWORD: "**kwargs"}.get(
            each.kind, each.name
        )
        words.append(name + "=" * (each.default is not each.empty))
    return "async " * inspect.iscoroutinefunction(value) + ", ".join(words)


def names() -> dict[str, str | None]:
    packages = [m.name for m in pkgutil.walk_packages(toolcell.__path__, "toolcell.") if m.ispkg]
    paths = [
        f"{package}:{name}"
        for package in ["toolcell", *packages]
        if package not in INTERNAL
        for name in getattr(importlib.import_module(package), "__all__", ())
    ]
    found, seen = {}, set()
    for path in paths + DOCUMENTED:
        value = pkgutil.resolve_name(path)
        found[path] = parameters(value)
        if inspect.isclass(value) and value not in seen:
            seen.add(value)
            for owner in (c for c in value.__mro__ if c.__module__.startswith("toolcell")):
                for member in vars(owner):
                    if not member.startswith("_") or member in PROTOCOLS:
                        found[f"{path}.{member}"] = parameters(getattr(value, member))
    return found


def commands() -> list[str]:
    """One line for each command, and for each spelling, choice and variable of a parameter."""
    context, lines = click.Context(program), []
    for name in ["", *program.list_commands(context)]:
        command = program.get_command(context, name) if name else program
        prefix = f"toolcell {name}".strip()
        lines.append(prefix)
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        for number, each in enumerate(arguments, 1):
            lines.append(f"{prefix} ARGUMENT{number}" + "..." * (each.nargs == -1))
        for each in (each for each in command.params if isinstance(each, click.Option)):
            value = "" if each.is_flag else " VALUE" + "..." * each.multiple
            lines += [f"{prefix} {flag}{value}" for flag in each.opts + each.secondary_opts]
            lines += [f"{prefix} {each.opts[0]} {one}" for one in getattr(each.type, "choices", ())]
            if each.envvar:
                lines.append(f"{prefix} {each.opts[0]} ${each.envvar}")
    return lines


def routes() -> list[str]:
    """Nothing is started, so no file is made and no address is reached."""
    cell = toolcell.Toolcell(toolcell.parse_policy("version = 1"))
    app = create_app(cell, ServeOptions(model_url="http://127.0.0.1:1/v1"))
    return sorted(f"{route.method} {route.resource.canonical}" for route in app.router.routes())


if __name__ == "__main__":
    print(json.dumps({"names": names(), "commands": commands(), "routes": routes()}, indent=0))

"""A program written against a release keeps working: its names, arguments, flags and routes."""

import json
import pkgutil
from pathlib import Path

import pytest

from tests.public_api import surface


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_bytes())


def split(signature):
    """The positional parameters in order, all of them, and those that are required."""
    words = [word for word in signature.removeprefix("async ").split(", ") if word]
    end = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
    names = [word.rstrip("=") for word in words]
    required = {word for word in words if not word.endswith("=") and not word.startswith("*")}
    return names[:end], set(names) - {"*"}, required


def accepts(new, old):
    """Whether every call that fits the signature `old` also fits `new`."""
    if new is None or new.startswith("async ") != old.startswith("async "):
        return False
    (positional, names, required), (was_positional, were_named, was_required) = map(
        split, (new, old)
    )
    same_order = positional[: len(was_positional)] == was_positional
    return same_order and names >= were_named and required <= was_required


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ("a, b=, *, c=", True),
        ("a=, b=, c=, *, d=", True),
        ("b=, a=, *, c=", False),
        ("a, b, *, c=", False),
        ("a, *, b=, c=", False),
        ("a, b=", False),
        ("a, b=, *, c=, d", False),
        ("async a, b=, *, c=", False),
    ],
)
def test_the_comparison_of_signatures(new, verdict):
    assert accepts(new, "a, b=, *, c=") is verdict


def test_every_name_exists_and_takes_the_same_arguments(released):
    broken = []
    for path, old in released["names"].items():
        try:
            new = surface.parameters(pkgutil.resolve_name(path))
        except (ImportError, AttributeError):
            broken.append(f"{path} is gone")
            continue
        if old is not None and not accepts(new, old):
            broken.append(f"{path} took ({old}), and now takes ({new})")
    assert broken == []


def test_every_name_is_still_exported(released):
    paths = [path.split(":") for path in released["names"] if path not in surface.DOCUMENTED]
    exported = [(package, name) for package, name in paths if "." not in name]
    assert [each for each in exported if each[1] not in pkgutil.resolve_name(each[0]).__all__] == []


def test_every_command_and_flag_exists(released):
    assert set(released["commands"]) - set(surface.commands()) == set()


async def test_every_route_exists(released):
    assert set(released["routes"]) - set(surface.routes()) == set()

"""Arranges the heap so that a run dirties few of the snapshot's pages. Each one costs a copy."""

import gc
import sys
from collections.abc import Iterator
from types import CodeType

import _memory

_CLEAR_STRETCH = 128 * 1024
_BYTES_OVERHEAD = 21
_plugs: list[object] = [None] * 60_000


def _plug(size: int, stretch: int, slot: int) -> int:
    """Take blocks of this size until they come out side by side. Gives the next free slot."""
    first = start = last = 0
    while last - start < stretch:
        _plugs[slot] = bytes(size - _BYTES_OVERHEAD) if size > _BYTES_OVERHEAD else object()
        if (address := id(_plugs[slot])) != last + size:
            first, start = slot, address
        slot, last = slot + 1, address
    while stretch == _CLEAR_STRETCH and slot > first:
        slot -= 1
        _plugs[slot] = None
    return slot


def plug_holes() -> None:
    """Importing leaves holes on nearly every page, and malloc would scatter a run among them."""
    gc.collect()
    slot = _plugs.index(None)
    # A large block goes in the smallest hole that fits, and a small one in a hole of its own size.
    for size in (4096, 1024, 256):
        slot = _plug(size, _CLEAR_STRETCH, slot)
    for size in range(240, 0, -16):
        slot = _plug(size, 4 * size, slot)


def _held_by(thing: object) -> Iterator[object]:
    yield from gc.get_referents(thing)
    # The collector does not look into code, nor at keys that are all strings.
    if type(thing) is CodeType:
        yield from (thing.co_consts, thing.co_names, thing.co_name, thing.co_qualname)
    elif isinstance(thing, dict):
        yield from dict.keys(thing)


def make_immortal(*spared: object) -> None:
    """To use a mortal object is to write its reference count. None of these is ever freed."""
    gc.collect()
    left_out = {id(thing) for thing in (*spared, spared, _plugs)}
    waiting = gc.get_objects()
    while waiting:
        if id(thing := waiting.pop()) not in left_out:
            _memory.make_immortal(thing)
            waiting += (held for held in _held_by(thing) if not sys._is_immortal(held))


def settle() -> None:
    """Call last, before the snapshot."""
    plug_holes()
    plug_holes()  # Those that its own variables left.
    # A collection that walked the snapshot would write to every page of it.
    gc.freeze()
    gc.set_threshold(20_000)

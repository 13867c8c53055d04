"""Arranges the heap so that a run dirties few of the snapshot's pages. Each one costs a copy."""

import gc
import sys
from collections.abc import Iterator
from types import CodeType

import _memory

_CONTIGUOUS = 128 * 1024
_BYTES_OVERHEAD = 21
_fillers: list[object] = [None] * 60_000


def _fill(size: int, length: int, slot: int) -> int:
    """Allocate blocks of `size` until `length` bytes are contiguous. Returns the next slot."""
    first = start = last = 0
    while last - start < length:
        _fillers[slot] = bytes(size - _BYTES_OVERHEAD) if size > _BYTES_OVERHEAD else object()
        if (address := id(_fillers[slot])) != last + size:
            first, start = slot, address
        slot, last = slot + 1, address
    while length == _CONTIGUOUS and slot > first:
        slot -= 1
        _fillers[slot] = None
    return slot


def fill_holes() -> None:
    """Importing leaves holes on nearly every page, and malloc would scatter a run among them."""
    gc.collect()
    slot = _fillers.index(None)
    # A large block goes in the smallest hole that fits, and a small one in a hole of its own size.
    for size in (4096, 1024, 256):
        slot = _fill(size, _CONTIGUOUS, slot)
    for size in range(240, 0, -16):
        slot = _fill(size, 4 * size, slot)


def _held_by(thing: object) -> Iterator[object]:
    yield from gc.get_referents(thing)
    # The collector does not look into code, nor at keys that are all strings.
    if type(thing) is CodeType:
        yield from (thing.co_consts, thing.co_names, thing.co_name, thing.co_qualname)
    elif isinstance(thing, dict):
        yield from dict.keys(thing)


def make_immortal(*mortal: object) -> None:
    """Using a mortal object writes its reference count, which copies its page."""
    gc.collect()
    left_out = {id(thing) for thing in (*mortal, mortal, _fillers)}
    waiting = gc.get_objects()
    while waiting:
        if id(thing := waiting.pop()) not in left_out:
            _memory.make_immortal(thing)
            waiting += (held for held in _held_by(thing) if not sys._is_immortal(held))


def freeze() -> None:
    """Call last, before the snapshot."""
    fill_holes()
    fill_holes()  # The first pass leaves holes where its own variables were.
    # A collection that walked the snapshot would write to every page of it.
    gc.freeze()
    gc.set_threshold(20_000)

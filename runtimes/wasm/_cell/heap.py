"""Arranges the heap so that a run dirties few of the snapshot's pages. Each one costs a copy."""

import gc
from functools import partial

_CLEAR_STRETCH = 128 * 1024
_plugs: list[object] = [None] * 100_000


def settle() -> None:
    """Call last, before the snapshot."""
    gc.collect()
    # malloc takes the smallest hole first, and importing has left holes on nearly every page.
    # Plug them, from large to small, until what is allocated comes out side by side.
    sizes = {size: partial(bytes, size) for size in (4000, 1000, 200, 60, 20)} | {0: object}
    slots = iter(range(len(_plugs)))
    for size, allocate in sizes.items():
        start = last = 0
        for slot in slots:
            _plugs[slot] = allocate()
            address = id(_plugs[slot])
            start, last = start if 0 < address - last <= size + 96 else address, address
            if last - start >= _CLEAR_STRETCH:
                break
    # A collection that walked the snapshot would write to every page of it.
    gc.freeze()
    gc.set_threshold(20_000)

"""Finds the pages of the snapshot that most runs touch, for an instance to fault in ahead.

The answer only decides who pays for those faults. A wrong one makes runs slower, and no different.
"""

import contextlib
import mmap
import re
import struct
import threading
from pathlib import Path

from wasmtime.component import Component, Linker

from toolcell.engines.base import Job
from toolcell.engines.wasm.boundary import NO_PAGES, Instance, Nobody
from toolcell.engines.wasm.guest import encode_job
from toolcell.limits import KIB, Limits
from toolcell.script import Script

_PAGE = 4 * KIB
_PRESENT, _FROM_FILE = 1 << 63, 1 << 61
# The kernel maps this many pages of a file at each fault.
_FAULT_AROUND = 16
# A guest's memory: after a guard come its stack, and the snapshot from the runtime's file.
_MEMORY = re.compile(r" ---p .*\n(\w+)-\w+ rw-p 00000000 .*\n\S+ rw-p .*\.cwasm")
_CODE = "print(x := mcp.a.b(c='d'))\nx['e']"
_SAMPLE = Job(
    script=Script(source=_CODE, code=_CODE, last_expression=(_CODE.index("x["), len(_CODE))),
    limits=Limits(),
    seed=2**52,
    servers=("a",),
)

_found: dict[str, bytes] = {}
_finding = threading.Lock()


class _Tool(Nobody):
    def exchange(self, message: bytes) -> bytes:
        return b'[1,null,{"e":"f"}]'


def _memories() -> set[str]:
    return set(_MEMORY.findall(Path("/proc/self/maps").read_text(errors="replace")))


def _page_table(linker: Linker, component: Component) -> bytes:
    """That of an instance which has run the sample. Raises OSError or ValueError."""
    before, limits = _memories(), _SAMPLE.limits
    with contextlib.closing(Instance(linker, component)) as instance:
        instance.run(encode_job(_SAMPLE), _Tool(), memory=limits.memory, fuel=limits.fuel, most=KIB)
        (start,) = _memories() - before
        with open("/proc/self/pagemap", "rb", buffering=0) as entries:
            entries.seek(8 * (int(start, 16) // _PAGE))
            return entries.read(8 * len(NO_PAGES))


def _marks(page_table: bytes) -> bytes:
    marks, window = bytearray(NO_PAGES), -1
    for page, (entry,) in enumerate(struct.iter_unpack("Q", page_table)):
        if entry & _PRESENT and not entry & _FROM_FILE:
            marks[page] = ord("w")
        elif entry & _PRESENT and page // _FAULT_AROUND != window:
            marks[page], window = ord("r"), page // _FAULT_AROUND
    return bytes(marks)


def hot_pages(linker: Linker, component: Component, build: str) -> bytes:
    """A mark for each page: `w` to write to it, `r` to read it, or `.`. Linux alone can tell."""
    # Once for a process, while it has no other instance to be taken for the sample's.
    with _finding:
        if build not in _found:
            _found[build] = NO_PAGES
            if mmap.PAGESIZE == _PAGE:
                with contextlib.suppress(OSError, ValueError):
                    _found[build] = _marks(_page_table(linker, component))
        return _found[build]

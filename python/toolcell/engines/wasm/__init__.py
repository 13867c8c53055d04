"""CPython 3.14 on WebAssembly."""

from toolcell.engines.wasm.engine import WasmEngine

__all__ = ["WasmEngine"]

"""How Wasmtime is set up. These choices are compiled into the cached runtime."""

from wasmtime import Config, Engine
from wasmtime import _bindings as ffi

from toolcell.limits import MIB

# CPython frees a linked structure recursively, at about 1 MiB of stack for 2,000 nodes.
WASM_STACK = 32 * MIB
# Wasmtime trusts that the thread has this much. With no room to spare, the host would crash.
THREAD_STACK = WASM_STACK + 8 * MIB


def new_engine() -> Engine:
    config = Config()
    config.consume_fuel = True
    config.epoch_interruption = True
    # Wasmtime aborts if the Wasm stack is larger than the async one, though that is never used.
    ffi.wasmtime_config_async_stack_size_set(config.ptr(), THREAD_STACK)
    config.max_wasm_stack = WASM_STACK
    return Engine(config)

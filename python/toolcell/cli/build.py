"""`toolcell build`."""

import click

from toolcell.cli.terminal import one_line


@click.command()
def build() -> None:
    """Build and cache the Wasm runtime ahead of its first use.

    This takes about a minute, and does nothing if the cache is good. TOOLCELL_CACHE moves the
    cache.
    """
    from toolcell.engines.wasm.cache import cache_folder, load_runtime
    from toolcell.engines.wasm.settings import new_engine

    _, digest = load_runtime(new_engine())
    click.echo(one_line(f"The Wasm runtime (build {digest}) is ready in {cache_folder()}"))

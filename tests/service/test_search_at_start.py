import shutil

import pytest

from tests.search_model import SEMANTIC, damaged_model, default_model
from tests.waiting import until
from toolcell import Settings, Toolcell
from toolcell.catalog.embedding import load_model
from toolcell.policy import PolicyError


async def test_it_does_not_start_without_the_model(make_cell, tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLCELL_CACHE", str(tmp_path / "cache"))
    with pytest.raises(PolicyError, match="run `toolcell build --policy`"):
        await make_cell(SEMANTIC)
    assert not (tmp_path / "cache").exists()


async def test_it_does_not_start_with_a_damaged_model(make_cell, tmp_path):
    damaged_model(tmp_path / "mine")
    with pytest.raises(PolicyError, match="mine does not load"):
        await make_cell(f'{SEMANTIC}search_model = "mine"', engines_ready=False)


async def test_a_reload_without_the_model_keeps_the_old_policy(tmp_path):
    path = tmp_path / "p.toml"
    path.write_text("version = 1")
    async with Toolcell(path, Settings(engines_ready=False)) as cell:
        path.write_text(f'version = 1\n{SEMANTIC}search_model = "./absent"')
        [error] = await cell.reload()
        assert ("must hold tokenizer.json" in error, cell.policies["p"].search) == (True, "words")


@pytest.mark.search
async def test_the_tools_are_embedded_before_any_search(make_cell, shop, tmp_path):
    shutil.copytree(default_model(), tmp_path / "mine")
    cell = await make_cell(f'{SEMANTIC}search_model = "mine"\n{shop.toml()}')
    catalog = await cell.catalog()

    async def embedded():
        cached = load_model(catalog.policy)._cached_vector.cache_info()
        return cached.hits + cached.misses == 2 * len(catalog.tools)

    await until(embedded)
    assert catalog.search("sum of 2 and 3").startswith("mcp.shop.add(")

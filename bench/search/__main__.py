"""How often search finds the right tool among those of real MCP servers.

Run as `python -m bench.search`. Needs npm and the extra `search`, and downloads the default model.
"""

import argparse
import tomllib
from pathlib import Path

import platformdirs
import tomli_w

from bench.search.servers import Listings, real_listings
from toolcell.catalog import Catalog
from toolcell.cli.search_model import prepare_model
from toolcell.policy import parse_policy

Requests = dict[str, list[str]]


def catalog_of(listings: Listings, **keys: str) -> Catalog:
    """Under a policy with those keys. Nothing listens at its address."""
    servers = {name: {"url": "http://127.0.0.1:9/mcp", "read": ["*"]} for name in listings}
    policy = parse_policy(tomli_w.dumps({"version": 1, **keys, "servers": servers}))
    return Catalog(policy, listings)


def score(catalog: Catalog, requests: Requests) -> tuple[list[str], list[str]]:
    """The cells of a row of the table, and a line for each request that missed."""
    listed = {f"{tool.server}.{tool.name}" for tool in catalog.tools}
    if unknown := set().union(*requests.values()) - listed:
        raise SystemExit(f"No server lists {', '.join(sorted(unknown))}.")
    hits: dict[int, list[bool]] = {1: [], 3: [], 8: []}
    empty, misses = [], []
    for request, right in requests.items():
        found = [f"{entry.server}.{entry.name}" for entry in catalog.entries(request)]
        if right:
            for top, outcomes in hits.items():
                outcomes.append(any(name in right for name in found[:top]))
        else:
            empty.append(not found)
        if not (hits[3] if right else empty)[-1]:
            misses.append(f"{request}: {', '.join(found[:3]) or 'nothing'}")
    return [f"{sum(each)} of {len(each)}" for each in (*hits.values(), empty)], misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cache = platformdirs.user_cache_path("toolcell-bench") / "search"
    parser.add_argument("--cache", type=Path, default=cache, help="where the servers are installed")
    parser.add_argument("--requests", choices=("held_out", "tuning"), default="held_out")
    parser.add_argument("--model", help="a search_model other than the default")
    parser.add_argument("--misses", action="store_true", help="show what each miss found")
    given = parser.parse_args()

    listings = real_listings(given.cache.absolute())
    requests = tomllib.loads(Path(__file__).with_name("requests.toml").read_text())[given.requests]
    model = {"search_model": given.model} if given.model else {}
    catalogs = [catalog_of(listings), catalog_of(listings, search="semantic", **model)]
    prepare_model(catalogs[1].policy)
    scores = {catalog.policy.search: score(catalog, requests) for catalog in catalogs}

    print(f"{len(catalogs[0].tools)} tools of {len(listings)} servers\n")
    print("| `search` | First | In the top 3 | In the top 8 | Nonsense finds nothing |")
    print("|---|---|---|---|---|")
    for method, (cells, _) in scores.items():
        print(f'| `"{method}"` | {" | ".join(cells)} |')
    for method, (_, misses) in scores.items() if given.misses else ():
        print(f"\nMissed by {method}:", *misses, sep="\n  ")


if __name__ == "__main__":
    main()

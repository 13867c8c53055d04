"""Tokens in the `execute_python` definition, against the JSON definitions that it replaces.

Run as `python -m bench.tokens`. Needs `tokenizers`, and downloads one tokenizer from Hugging Face.
"""

import argparse
import json

from tokenizers import Tokenizer

from bench.catalogs import listings, policy_for
from toolcell.catalog import Catalog
from toolcell.contract import ToolSpec

CODE = {"type": "string", "description": "The Python script to run."}
INPUT = {"type": "object", "properties": {"code": CODE}, "required": ["code"]}


def definition(spec: ToolSpec) -> dict[str, object]:
    """A tool as `tools/list` gives it."""
    output = {"outputSchema": spec.output_schema} if spec.output_schema else {}
    basics = {"name": spec.name, "description": spec.description, "inputSchema": spec.input_schema}
    return basics | output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = Tokenizer.from_pretrained(parser.parse_args().tokenizer)
    tokenizer.truncation = None
    encoder = tokenizer.compile()

    def tokens(specs: list[ToolSpec]) -> int:
        # The spacing that chat templates give a tool's JSON.
        text = json.dumps([definition(spec) for spec in specs], ensure_ascii=False)
        return len(encoder.encode(text, add_special_tokens=False).ids)

    print("| Tools | Output schemas | Engine | JSON definitions | `execute_python` | Share |")
    print("|---|---|---|---|---|---|")
    for tools, typed, engine in (
        (16, False, "wasm"),
        (16, False, "monty"),
        (16, True, "wasm"),
        (40, False, "wasm"),
        (300, False, "wasm"),
        (300, False, "monty"),
        (3000, False, "wasm"),
    ):
        servers = listings(tools, typed=typed)
        text = Catalog(policy_for(servers, engine=engine), servers).instructions()
        theirs = tokens([spec for specs in servers.values() for spec in specs])
        ours = tokens([ToolSpec(name="execute_python", description=text, input_schema=INPUT)])
        cells = (f"{tools:,}", "yes" if typed else "no", engine, f"{theirs:,}", f"{ours:,}")
        print(f"| {' | '.join(cells)} | {ours / theirs:.1%} |")


if __name__ == "__main__":
    main()

"""Coverage-guided fuzzing, with atheris, of the parsers that Toolcell has of its own."""

import functools
import gc
import os
import random
import traceback
from pathlib import Path
from types import FunctionType

import atheris

from tests.fuzz.campaign import HANG
from tests.fuzz.generators import mutations, samples
from tests.fuzz.oracles import parsers


def _write_corpus(given):
    Path("corpus").mkdir()
    for number, text in enumerate(given.inputs):
        Path("corpus", f"{number:03}").write_bytes(text.encode())
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in given.words)
    Path("words").write_text("".join(f'"{word}"\n' for word in escaped))


def _instrument(packages):
    """atheris's import hook takes all of Toolcell or none, and all is slow to start."""
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__globals__.get("__name__", "").startswith(packages):
            atheris.instrument_func(each)


def _fuzz(oracle, given, modules, campaign):
    os.chdir(campaign.folder)
    _write_corpus(given)
    _instrument(tuple(f"toolcell.{name}" for name in modules.split()))
    check = getattr(parsers, oracle)

    def leave(status):
        # libFuzzer never returns, and ends the process without running Python's own clean-up.
        campaign.save()
        os._exit(status)

    def test(data):
        if campaign.spent:
            leave(0)
        campaign.generated += 1
        try:
            campaign.saw(check(data))
        except Exception:
            print(f"{traceback.format_exc()}\nInput: {data!r}", flush=True)
            leave(1)

    def mutate(data, most, seed):
        if seed % 4 == 0:
            return atheris.Mutate(data, most)
        return mutations.mutate(data, given.words, random.Random(seed))[:most]

    flags = [f"-seed={campaign.seed}", f"-timeout={HANG}", "-dict=words", "-max_len=4096"]
    # Fewer changes at a time, so that more inputs get past the syntax to what lies behind it.
    atheris.Setup(
        ["fuzz", "corpus", *flags, "-mutate_depth=2", "-reload=0", "-verbosity=0"],
        test,
        custom_mutator=mutate,
    )
    atheris.Fuzz()


script = functools.partial(_fuzz, "script", samples.SCRIPT, "script engines.monty")
policy = functools.partial(_fuzz, "policy", samples.POLICY, "policy limits")
mcp_config = functools.partial(_fuzz, "mcp_config", samples.MCP_CONFIG, "policy")
framing = functools.partial(_fuzz, "framing", samples.FRAMING, "upstream")
result = functools.partial(_fuzz, "result", samples.RESULT, "upstream")
schema = functools.partial(_fuzz, "schema", samples.SCHEMA, "catalog")
paging = functools.partial(_fuzz, "page", samples.PAGING, "catalog")
model_stream = functools.partial(_fuzz, "model_stream", samples.MODEL_STREAM, "bridge")

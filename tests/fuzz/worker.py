"""Runs one fuzzer, in a process whose crash or hang is a finding like any other."""

import faulthandler
import importlib
import sys

from tests.fuzz import guards
from tests.fuzz.campaign import load
from tests.fuzz.fuzzers import FUZZERS


def main(folder):
    faulthandler.enable()
    campaign = load(folder)
    if campaign.guard:
        guards.GUARDS[campaign.guard].disable()
    module, _, function = FUZZERS[campaign.name].target.partition(":")
    try:
        getattr(importlib.import_module(f"tests.fuzz.targets.{module}"), function)(campaign)
    except AssertionError as error:
        campaign.finding = str(error).partition("\n")[0][:200]
        sys.exit("\n".join(part[:4000] for part in (str(error), *getattr(error, "__notes__", ()))))
    finally:
        campaign.save()


if __name__ == "__main__":
    main(sys.argv[1])

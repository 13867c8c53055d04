"""Hides known secrets wherever they occur in a value."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from toolcell.policy import HIDDEN, Policy

# A shorter value would match in ordinary text. Scripts choose these, so the work is bounded too.
_LENGTHS = range(4, 4097)
_MOST = 16


def note_secrets(known: set[str], values: Iterable[str]) -> None:
    """Add values to those that are looked for. The rest are hidden only under their own names."""
    for value in values:
        if len(known) >= _MOST:
            return
        if len(value) in _LENGTHS:
            known.add(value)


def given_secrets(policy: Policy, inputs: Mapping[str, Any]) -> set[str]:
    """The servers' credentials and the secret inputs. A script has no say in these."""
    known: set[str] = set()
    if inputs:
        note_secrets(known, policy.redacted(dict(inputs))[1])
    return known.union(policy.secrets)


def scrub(value: Any, secrets: Iterable[str]) -> Any:
    """A copy of a JSON value without these secrets, also where Python or JSON has escaped them."""
    forms = {form for one in secrets for form in (one, repr(one)[1:-1], json.dumps(one)[1:-1])}
    if not forms:
        return value
    everything = repr(value)
    # Few values hold any, and a search for one string is far quicker than a walk with a pattern.
    forms = {form for form in forms if not form.isalnum() or form in everything}
    if not forms:
        return value
    hide = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True)))).sub

    def copy(item: Any) -> Any:
        if isinstance(item, str):
            return hide(HIDDEN, item)
        if isinstance(item, dict):
            return {copy(key): copy(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [copy(each) for each in item]
        return HIDDEN if type(item) is int and str(item) in forms else item

    return copy(value)

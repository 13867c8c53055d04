import json
from unittest import mock

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import Raw

from toolcell.upstream import decode_text, results

TEXT = st.lists(st.sampled_from([*',\\"{}[]aé😀\n', "},{"])).map("".join)
ROWS = st.lists(
    st.recursive(
        TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=4
    ).map(lambda value: {"k": value})
)


@settings(deadline=None)
@given(TEXT, st.booleans(), st.integers(1, 12))
def test_unescaping_in_slices_gives_the_same_text(text, ascii_only, size):
    with mock.patch.object(results, "SLICE", size):
        assert results.unescape(Raw(json.dumps(text, ensure_ascii=ascii_only))) == text.encode()


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(ROWS, st.integers(0, 999), st.sampled_from(["", *',"{}[]', "},{"]), st.integers(4, 40))
def test_checking_in_slices_agrees_with_a_parser(rows, place, damage, size):
    text = json.dumps(rows, ensure_ascii=False)
    place = 1 + place % len(text)
    text = text[:place] + damage + text[place:]
    try:
        expected = json.loads(text)
    except ValueError:
        expected = text
    with mock.patch.object(results, "SLICE", size):
        assert json.loads(decode_text(text)) == expected


def test_ordinary_rows_are_checked_in_slices():
    for indent in (None, 2):
        assert results.is_long_list(json.dumps([{"a": "b"}] * 50_000, indent=indent).encode())

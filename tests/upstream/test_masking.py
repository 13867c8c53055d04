import json
from urllib.parse import quote, quote_plus

import pytest

from toolcell.upstream import mask
from toolcell.upstream.masking import Masker

SECRET = 'p@ss/w"rd\\ é😀<9>'
ESCAPED = json.dumps(SECRET)[1:-1]


@pytest.mark.parametrize(
    "spelling",
    [
        SECRET,
        ESCAPED,
        json.dumps(SECRET, ensure_ascii=False)[1:-1],
        json.dumps(ESCAPED)[1:-1],
        ESCAPED.replace("/", "\\/").replace("<", "\\u003C"),
        "".join(f"\\u{unit}" for unit in SECRET.encode("utf-16-be").hex(" ", 2).split()),
        quote(SECRET),
        quote_plus(SECRET),
    ],
)
def test_every_spelling_is_masked(spelling):
    assert mask(f"a {spelling} z", [SECRET]) == "a [masked] z"
    document = json.dumps({spelling: [spelling]}).encode()
    assert json.loads(Masker([SECRET]).json(document)) == {"[masked]": ["[masked]"]}


@pytest.mark.parametrize(
    ("secret", "document", "masked"),
    [
        ("12345678", b"[912345678, 1.10]", b'["9[masked]", 1.10]'),
        ("nabcdefg", b'["\\nabcdefg"]', b'["\\nabcdefg"]'),
        ('a","b', b'["a","b"]', b'["a","b"]'),
    ],
)
def test_masking_keeps_json_well_formed(secret, document, masked):
    assert Masker([secret]).json(document) == masked


def test_a_secret_inside_another_leaves_no_remainder():
    assert mask("abcdefgh-ijkl", ["abcdefgh", "abcdefgh-ijkl", ""]) == "[masked]"


def test_each_line_of_a_key_is_masked():
    assert mask("MIIEvQIBADANBgkqhkiG", ["BEGIN\nMIIEvQIBADANBgkqhkiG\nEND"]) == "[masked]"


def test_a_clean_document_is_not_copied():
    document = b'{"a": "\\u00e9"}'
    assert Masker([SECRET]).json(document) is document

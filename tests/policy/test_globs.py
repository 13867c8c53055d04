from fnmatch import fnmatchcase
from itertools import product

from toolcell.policy.globs import common_match

TOKENS = ["a", "b", "*", "?", "[!a]"]
GLOBS = ["".join(each) for size in (1, 2, 3) for each in product(TOKENS, repeat=size)]
NAMES = ["".join(each) for size in range(7) for each in product("ab", repeat=size)]


def test_two_globs_have_an_example_exactly_when_some_name_matches_both():
    matched = {glob: {name for name in NAMES if fnmatchcase(name, glob)} for glob in GLOBS}
    for first, second in product(GLOBS, GLOBS[::3]):
        name = common_match(first, second)
        assert (name is not None) == bool(matched[first] & matched[second]), (first, second)
        assert name is None or (fnmatchcase(name, first) and fnmatchcase(name, second))

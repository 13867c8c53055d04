"""Changes to an input that tend to keep its syntax, so that it reaches what lies behind that."""

import contextlib
import json
import re

_TOKEN = re.compile(r'"[^"\n]*"|\w+|\s+|.', re.DOTALL)


def _slots(value):
    """Each container in a JSON value, once for each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])


def _change_tree(text, words, random):
    tree = json.loads(text)
    slots = list(_slots(tree))
    (parent, key), (other, other_key) = random.choice(slots), random.choice(slots)
    word = random.choice(words)
    with contextlib.suppress(ValueError):
        word = json.loads(word)
    value = random.choice([word, word, json.loads(json.dumps(other[other_key]))])
    match random.randrange(5):
        case 0:
            del parent[key]
        case 1 if isinstance(parent, dict):
            parent[random.choice(words).strip('"')] = value
        case 2:
            parent[key] = random.choice([[parent[key]], {str(word): parent[key]}])
        case _:
            parent[key] = value
    return json.dumps(tree)


def _kind(token):
    return token[0] == '"', token[0].isdigit(), token[0].isalpha(), token.isspace()


def _change_text(text, words, random):
    parts = random.choice([text.splitlines(keepends=True), _TOKEN.findall(text)])
    at = random.randrange(len(parts))
    alike = [part for part in parts if _kind(part) == _kind(parts[at])]
    old, word = parts[at], random.choice(words)
    parts[at] = random.choice(["", old * 2, random.choice(alike), word, word + old])
    if old[0] == '"' and random.randrange(2):
        parts[at] = f'{old[:-1]}{word}"'
    return "".join(parts)


def mutate(data, words, random):
    text = data.decode("utf-8", "replace") or " "
    try:
        text = _change_tree(text, words, random)
    except (ValueError, IndexError, RecursionError):
        text = _change_text(text, words, random)
    return text.encode("utf-8", "replace")

"""Parse an MCP client's settings: JSON with comments, TOML or YAML.

An error gives a position and never the text there, which may be a credential.
"""

import json
import re
from typing import Any

import yaml

from toolcell.policy.document import FENCE_HINT, MAX_FILE, parse_toml
from toolcell.policy.errors import BadConfig

_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[\]}])")

_FIRST_LINE = re.compile(r"^[^\S\n]*+[^#\s].*", re.MULTILINE)
_TOML_START = re.compile(r"""\[\[?[\w"' ][^\]{]*+\]\]?\s*+(#|$)|(?:[\w. -]|"[^"]*+")++=""")
_YAML_START = re.compile(r"---|%YAML|- |[\w-]++ *+:(\s|$)")

_YAML_NO_BREAK_SPACE = re.compile(r"^[ -]*+(?:[\w-]++:)?\xa0", re.MULTILINE)
_YAML_TAG = "tag:yaml.org,2002:"
_MAX_EXPANDED = 2 * MAX_FILE
_HALF_A_CHARACTER = "has a \\u escape that is not a character, or is half a character"


def parse_config(text: str, suffix: str) -> Any:
    """The file's data. Its first line tells the format, or else `suffix` does. Raises BadConfig."""
    first = found[0].strip() if (found := _FIRST_LINE.search(text)) else ""
    if not first:
        raise BadConfig((), "has no servers; the file is empty")
    if first.startswith("```"):
        raise BadConfig((), f"is not a client's settings{FENCE_HINT}")
    if _TOML_START.match(first):
        suffix = ".toml"
    elif _YAML_START.match(first):
        suffix = ".yaml"
    elif first.startswith(("{", "//", "/*")):
        suffix = ".json"
    parsers = {".toml": parse_toml, ".yaml": _parse_yaml, ".yml": _parse_yaml}
    data = parsers.get(suffix.lower(), _parse_json)(text)
    try:
        json.dumps(data, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise BadConfig((), _HALF_A_CHARACTER) from None
    except ValueError:
        raise BadConfig((), "has a number that is too long") from None
    return data


def _parse_json(text: str) -> Any:
    # A JSON5 parser would read "C:\Users" as "C:Users". Spaces keep the line numbers right.
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    try:
        # Numbers stay as they are spelled, since they end up in a command or a variable.
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        hint = ""
        if "escape" in error.msg:
            hint = "; double each backslash"
        elif text[error.pos : error.pos + 1] in ("“", "”", "'"):
            hint = "; use straight double quotes"
        elif not text.strip():
            hint = "; the file is empty"
        elif text.lstrip().startswith('"'):
            hint = "; put { and } around it"
        raise BadConfig((), f"is not valid JSON: {error}{hint}") from None


def _parse_yaml(text: str) -> Any:
    # Text copied from a web page has these, and YAML takes them for part of a key or value.
    if space := _YAML_NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, space.end()) + 1
        raise BadConfig((), f"line {line} has a no-break space, U+00A0; use a plain space")
    # `safe_load` follows YAML 1.1, which reads the arguments `no` as False and `1.10` as 1.1.
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        hint = _yaml_hint(text[mark.index - mark.column :].partition("\n")[0], error.problem)
        place = f"line {mark.line + 1} column {mark.column + 1}"
        raise BadConfig((), f"is not valid YAML: {place}; {hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadConfig((), f"is not valid YAML: line {line} has a control character") from None
    except (ValueError, OverflowError):
        raise BadConfig((), _HALF_A_CHARACTER) from None
    return _YamlValues().of(root) if root else None


def _yaml_hint(line: str, problem: str) -> str:
    if "another document" in problem:
        return "keep one document in the file"
    if "\t" in line:
        return "use spaces, not tabs"
    if "escape" in problem:
        return "put text with backslashes in 'single quotes'"
    return "check the indentation, and put text that has any of @ * { } : in quotes"


class _YamlValues:
    """Turns YAML nodes into data, with numbers as they are spelled and aliases within a budget."""

    def __init__(self) -> None:
        self._budget = _MAX_EXPANDED

    def of(self, node: Any) -> Any:
        self._budget -= 4 + len(node.value)
        if self._budget < 0:
            raise BadConfig((), "is too large once its YAML aliases are expanded")
        if not node.tag.startswith(_YAML_TAG):
            raise self._bad(node, "put text that starts with ! in quotes")
        if isinstance(node, yaml.SequenceNode):
            return [self.of(each) for each in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if node.tag == f"{_YAML_TAG}null":
            return None
        if node.tag == f"{_YAML_TAG}bool":
            return {"true": True, "false": False}.get(node.value.lower(), node.value)
        if not node.style and node.value.startswith(("“", "‘")):
            raise self._bad(node, "use straight quotes")
        return node.value

    def _mapping(self, node: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            self.of(key)
            if not isinstance(key, yaml.ScalarNode):
                raise self._bad(key, "put text that has { or [ in quotes")
            if key.value in own:
                raise self._bad(key, "this key is given twice; join the two")
            item = self.of(value)
            if key.tag != f"{_YAML_TAG}merge":
                own[key.value] = item
                continue
            for source in item if isinstance(item, list) else [item]:
                if not isinstance(source, dict):
                    raise self._bad(value, "<< needs a mapping")
                for name, each in source.items():
                    merged.setdefault(name, each)
        return merged | own

    @staticmethod
    def _bad(node: Any, problem: str) -> BadConfig:
        return BadConfig((), f"line {node.start_mark.line + 1}: {problem}")

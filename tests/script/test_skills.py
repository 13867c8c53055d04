from pathlib import Path
from types import SimpleNamespace

import pytest

from toolcell.script import SkillError, load_skills, prepare

SHIPPED = Path(__file__).parents[2] / "policies" / "skills"
TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def load(folder, source, name="job.py"):
    (folder / name).write_bytes(source if isinstance(source, bytes) else source.encode())
    (skill,) = load_skills(folder)
    return skill


@pytest.mark.parametrize(
    ("parameter", "schema"),
    [
        ("str", TEXT),
        ("float = -1.5", {"type": "number", "default": -1.5}),
        ("int = 0x1_0", {**WHOLE, "default": 16}),
        ("bool = True", {"type": "boolean", "default": True}),
        ("str = 'é\\n\\u20ac' r'\\d'", {**TEXT, "default": "é\n€\\d"}),
        ("str = ''", {**TEXT, "default": ""}),
        ("list[int] = [1, 2]", {"type": "array", "items": WHOLE, "default": [1, 2]}),
        ("dict = {'a': [None]}", {"type": "object", "default": {"a": [None]}}),
        ("dict[str, int]", {"type": "object", "additionalProperties": WHOLE}),
        ("typing.Dict[str, Any]", {"type": "object"}),
        ("Literal['a', -1, None]", {"enum": ["a", -1, None]}),
        ("Optional[str] = None", {"anyOf": [TEXT, NULL], "default": None}),
        ("Union[str, int | None]", {"anyOf": [TEXT, WHOLE, NULL]}),
        ("list[str] | int | None", {"anyOf": [{"type": "array", "items": TEXT}, WHOLE, NULL]}),
        ("'list[str]'", {"type": "array", "items": TEXT}),
        ("Any", {}),
    ],
)
def test_annotation_becomes_a_schema(tmp_path, parameter, schema):
    inputs = load(tmp_path, f"def job(*, x: {parameter}):\n  'Doc.'").input_schema
    assert inputs["properties"] == {"x": schema}
    assert inputs["required"] == ([] if "default" in schema else ["x"])
    assert inputs["additionalProperties"] is False


def test_file_saved_on_windows_is_the_same_skill(tmp_path):
    source = '@cached\nasync def job() -> list[str]:\n  # note\n  """Größe.\n\n  More.\n  """\n'
    skill = load(tmp_path, source)
    assert (skill.description, skill.returns) == ("Größe.\n\nMore.", "list[str]")
    assert load(tmp_path, source.replace("\n", "\r\n").encode("utf-8-sig")) == skill


def test_other_files_are_passed_over(tmp_path):
    for name in ("README.md", "__init__.py", "._job.py"):
        (tmp_path / name).write_bytes(b"\xff")
    assert load(tmp_path, "def job(): 'Doc.'").name == "job"


@pytest.mark.parametrize(
    ("source", "line", "problem"),
    [
        ("def other(): 'Doc.'", None, "must define `def job"),
        ("\ndef job(): pass", 2, "needs a docstring"),
        ("def job(\n  x): 'Doc.'", 2, "`x` needs a type"),
        ("def job(x=1): 'Doc.'", 1, "`x` needs a type"),
        ("def job(*x: int): 'Doc.'", 1, "passed by name"),
        ("def job(**x): 'Doc.'", 1, "passed by name"),
        ("def job(x: int, /): 'Doc.'", 1, "passed by name"),
        ("def job(x: date): 'Doc.'", 1, "`date` is not JSON"),
        ("def job(x: dict[int, str]): 'Doc.'", 1, "keys must be `str`"),
        ("def job(x: int = f()): 'Doc.'", 1, "must be a literal"),
        ("def job(x: float = 1e999): 'Doc.'", 1, "must be a literal"),
        ("def job(x: str = None): 'Doc.'", 1, "add `| None`"),
        (f"def job(x: {'list[' * 99}int{']' * 99}): 'Doc.'", 1, "nested more than"),
        ("def job():\n  'Doc.'\n  x = = 1", 3, "invalid syntax"),
        ("def job(): 'Doc.'".encode("utf-16"), None, "save it as UTF-8"),
        ("def job(): 'Doc.'".encode("utf-16-le"), None, "save it as UTF-8"),
        pytest.param("#" * 200_000, None, "over 128 KiB", id="large"),
    ],
)
def test_error_names_the_file_line_and_problem(tmp_path, source, line, problem):
    with pytest.raises(SkillError) as caught:
        load(tmp_path, source)
    assert (caught.value.file.name, caught.value.line) == ("job.py", line)
    assert problem in str(caught.value)


def test_bad_name_and_missing_folder(tmp_path):
    with pytest.raises(SkillError, match="must be a Python name"):
        load(tmp_path, "", name="my-job.py")
    with pytest.raises(SkillError, match="cannot read the folder"):
        load_skills(tmp_path / "absent")


def test_overdue_orders_counts_only_those_past_the_cutoff():
    skill = {skill.name: skill for skill in load_skills(SHIPPED)}["overdue_orders"]
    assert list(skill.input_schema["properties"]) == ["days", "today"]
    assert [reference.name for reference in prepare(skill.source).references] == ["orders.search"]
    rows = [
        {"due_date": "2026-01-01", "total": "0.10"},
        {"due_date": "2026-01-29", "total": "0.20"},
        {"due_date": "2026-01-30", "total": "5.00"},
    ]
    names = {}
    exec(skill.source, names)
    names["mcp"] = SimpleNamespace(orders=SimpleNamespace(search=lambda status, fields: rows))
    assert names["overdue_orders"](today="2026-03-01") == {"count": 2, "total": "0.30"}

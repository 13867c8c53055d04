"""What keeps the core small enough to audit."""

import ast
import re
from collections import Counter
from pathlib import Path

import toolcell
from bench import trace

PACKAGE = Path(toolcell.__file__).parent


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_files_that_the_security_page_lists_exist():
    page = (Path(__file__).parents[2] / "SECURITY.md").read_text()
    listed = re.findall(r"`([a-z_/]+\.py)`", page.partition("## The files to audit")[2])
    assert len(listed) > 20
    assert [name for name in listed if not (PACKAGE / name).is_file()] == []


async def test_a_read_crosses_few_files(tmp_path):
    service, worker = await trace.crossed(tmp_path)
    assert "broker/broker.py" in service
    assert "engines/wasm/boundary.py" in worker - service
    assert len(service | worker) <= 35

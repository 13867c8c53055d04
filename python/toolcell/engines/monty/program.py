"""Turns a job into the code that Monty runs. Nothing that keeps the host safe rests on this."""

from msgspec import Struct

from toolcell.contract import Notice
from toolcell.engines.base import Job
from toolcell.engines.monty import laziness, library, statements, tools
from toolcell.engines.monty.source import MontySource, Unsupported
from toolcell.script import Script
from toolcell.script.syntax import parts

MAIN = "<python-input-0>"
_SCRIPT = "<script>"

_UNREAD = "_tc_ask('stop', 'unsupported', 'this syntax')\n"


class Unit(Struct, frozen=True):
    """A script or a skill, rewritten."""

    name: str
    source: str
    code: str
    header: tuple[int | None, ...]
    """For each line put before the source, the line of the source that it is about."""

    def line(self, line_of_code: int) -> int | None:
        if line_of_code <= len(self.header):
            return self.header[line_of_code - 1] if line_of_code > 0 else None
        line = line_of_code - len(self.header)
        return line if line <= self.source.count("\n") + 1 else None


class Program(Struct, frozen=True):
    """The units, by the file name that Monty reports for each."""

    units: dict[str, Unit]
    reads_inputs: bool = False
    warnings: tuple[Notice, ...] = ()
    own_messages: set[str] = set()
    """The messages of errors that the running script has made, where they read like Monty's."""


def build(job: Job) -> Program:
    """Raises Unsupported, or TooComplex."""
    main = MontySource(job.script, job, is_skill=False)
    if main.root.has_error:
        # Monty words the syntax error. If it finds none, the script must not run unguarded.
        unit = Unit(_SCRIPT, job.script.source, _UNREAD + job.script.source, (None,))
        return Program({MAIN: unit})
    _rewrite(main, job)
    units, notices = {}, list(main.notices)
    words = set(job.script.words)
    for name, script in job.skills.items():
        units[f"/tc_skill_{name}.py"] = _skill(name, script, job, notices)
        words |= script.words
    reads_inputs = "inputs" in words or "toolcell" in words
    ending = _finish(main)
    units[MAIN] = _unit(_SCRIPT, main, _opening(job, reads_inputs), ending)
    return Program(units, reads_inputs=reads_inputs, warnings=tuple(notices))


def _rewrite(source: MontySource, job: Job) -> None:
    library.read_imports(source)
    library.rewrite_imports(source)
    library.rewrite_names(source)
    escapes = tools.bind_names(source, job)
    library.import_implied(source)
    tools.mark_calls(source, escapes=escapes)
    statements.rewrite_classes(source)
    statements.rewrite_deletes(source)
    statements.declare_shadowed_builtins(source)
    statements.rewrite_labels(source)
    statements.rewrite_async(source)
    statements.rewrite_exceptions(source)
    laziness.rewrite_iterators(source, uses_host=tools.uses_tools(source))
    laziness.rewrite_generators(source, job.writes, escapes=escapes)


def _skill(name: str, script: Script, job: Job, notices: list[Notice]) -> Unit:
    source = MontySource(script, job, is_skill=True)
    try:
        if source.root.has_error:
            raise Unsupported("this syntax", None)
        _rewrite(source, job)
    except Unsupported as error:
        raise Unsupported(f"{error.feature}, in the skill {name}", None) from None
    notices += [
        Notice(note.kind, f"In the skill {name}: {note.message}") for note in source.notices
    ]
    first = ["from tc_core import host as _tc_host; _tc_ask = _tc_host.ask"]
    return _unit(f"<skill {name}>", source, first, "")


def _opening(job: Job, reads_inputs: bool) -> list[str]:
    lines = [
        "from tc_core import finish as _tc_finish, host as _tc_host",
        f"_tc_host.ask, _tc_host.output = _tc_ask, {job.limits.output}",
    ]
    if reads_inputs:
        lines.append("import json as _tc_module; _tc_host.inputs = _tc_module.loads(_tc_json)")
    if job.skills or "skills" in job.script.words:
        lines.append("import tc_tools as _tc_module; _tc_host.skills = _tc_module.Bag()")
    for name in job.skills:
        lines.append(f"import tc_skill_{name} as _tc_module")
        lines.append(f"_tc_host.skills.{name} = _tc_module.{name}")
    return lines


def _last_expression(source: MontySource) -> tuple[int, int] | None:
    """In bytes."""
    if source.script.last_expression is None:
        return None
    start, end = (len(source.script.code[:at].encode()) for at in source.script.last_expression)
    return start, end


def _finish(source: MontySource) -> str:
    for node in source.nodes["return_statement"]:
        if source.scope(node) is None:
            if values := parts(node):
                comma = "," if values[0].type == "list_splat" else ""
                source.surround(values[0].start_byte, node.end_byte, " _tc_finish((", f"{comma}))")
            else:
                source.replace(node, "return _tc_finish(None)")
    if last := _last_expression(source):
        if parts(source.root)[-1].type != "if_statement":
            source.surround(*last, "_tc_finish((", "))")
            return ""
        source.surround(*last, "return _tc_finish((", "))")
    return "\n\n_tc_finish(None)"


def _unit(name: str, source: MontySource, first: list[str], ending: str) -> Unit:
    imports = [
        f"from tc_{module} import "
        + ", ".join(f"{name} as _tc_{module}_{name}" for name in sorted(names))
        for module, names in sorted(source.shims.items())
    ]
    header = [(line, None) for line in first + imports] + source.header
    code = "".join(f"{line}\n" for line, _ in header) + source.code() + ending
    return Unit(name, source.script.source, code, tuple(line for _, line in header))

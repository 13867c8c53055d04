"""Reads a script before it runs. Nothing that keeps the host safe rests on this."""

from toolcell.script.imports import check_imports, may_import
from toolcell.script.model import Import, Reference, Script, UnboundName
from toolcell.script.preparation import prepare
from toolcell.script.skills import SkillError, load_skills
from toolcell.script.syntax import TooComplex

__all__ = [
    "Import",
    "Reference",
    "Script",
    "SkillError",
    "TooComplex",
    "UnboundName",
    "check_imports",
    "load_skills",
    "may_import",
    "prepare",
]

"""Reads a script before it runs. Nothing that keeps the host safe rests on this."""

from toolcell.script.imports import check_imports
from toolcell.script.model import Import, Reference, Script
from toolcell.script.preparation import prepare
from toolcell.script.skills import SkillError, load_skills
from toolcell.script.syntax import TooComplex

__all__ = [
    "Import",
    "Reference",
    "Script",
    "SkillError",
    "TooComplex",
    "check_imports",
    "load_skills",
    "prepare",
]

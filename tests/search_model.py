"""The real search model, for tests with the marker `search`."""

from pathlib import Path

from toolcell.cli.search_model import prepare_model
from toolcell.policy import parse_policy

SEMANTIC = 'search = "semantic"\n'


def default_model() -> Path:
    """Its folder. The first call downloads it."""
    return prepare_model(parse_policy(f"version = 1\n{SEMANTIC}"))


def damaged_model(folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "tokenizer.json").write_text("{")
    (folder / "model.onnx").write_text("cut short")

"""The model for search by meaning: where its files are, and how it turns a text into a vector.

The libraries of the extra `search` are imported only when a model is loaded.
"""

import os
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from toolcell.catalog.names import plain
from toolcell.policy import Policy, PolicyError

if TYPE_CHECKING:
    import numpy as np

    Vector = np.typing.NDArray[np.float32]

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
TOKENIZER_FILE = "tokenizer.json"
# The first that a model has is used.
WEIGHT_FILES = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")

_LIBRARIES = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")
_MAX_TOKENS = 128
_CACHED_VECTORS = 20_000


def hub_name(policy: Policy) -> str | None:
    """The name of the policy's model on the hub, or None if the policy names a folder."""
    name = policy.search_model or DEFAULT_MODEL
    return None if os.path.isabs(name) else name


def model_folder(policy: Policy) -> Path:
    """The policy's own folder, or else where `toolcell build` puts its model."""
    if (name := hub_name(policy)) is None:
        return Path(policy.search_model or "")
    root = os.environ.get("TOOLCELL_CACHE") or platformdirs.user_cache_path("toolcell")
    return Path(root, "search", name.replace("/", "--"))


def _weights(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if os.path.isfile(folder / name)), None)


def _unusable(policy: Policy, problem: str) -> PolicyError:
    advice = "; run `toolcell build --policy` on the policy's file" if hub_name(policy) else ""
    return PolicyError(f"policy {policy.name}: {problem}{advice}")


def require_extra(policy: Policy) -> None:
    """Raises PolicyError if the extra `search` is not installed."""
    if not all(map(find_spec, _LIBRARIES)):
        install = "run `pip install 'toolcell[search]'`"
        then = ", then `toolcell build --policy` on the policy's file" if hub_name(policy) else ""
        raise PolicyError(
            f'policy {policy.name}: search = "semantic" needs an extra; {install}{then}'
        )


def require_model(policy: Policy) -> None:
    """Raises PolicyError if the policy's search lacks its libraries or its files. Loads nothing."""
    if policy.search != "semantic":
        return
    require_extra(policy)
    folder = model_folder(policy)
    if not (_weights(folder) and os.path.isfile(folder / TOKENIZER_FILE)):
        if name := hub_name(policy):
            raise _unusable(policy, f"the search model {name} is not in {folder.parent}")
        files = f"{TOKENIZER_FILE} and one of {', '.join(WEIGHT_FILES)}"
        raise _unusable(policy, f"search_model: the folder {folder} must hold {files}")


class EmbeddingModel:
    """A sentence embedding model with mean pooling. Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        # Otherwise ONNX Runtime reports its use to Microsoft, from the moment it is imported.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime
        from tokenizers import Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        tokenizer.padding, tokenizer.truncation = None, Truncation(_MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            str(_weights(folder)), options, providers=["CPUExecutionProvider"]
        )
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._cached_vector = lru_cache(_CACHED_VECTORS)(self._vector)
        # A model of another kind fails here, and not in the first search.
        self._width = len(self._vector("text"))

    def _vector(self, text: str) -> "Vector":
        """Of length 1. Not in batches, where a quantized model lets texts affect each other."""
        import numpy as np

        ids = np.array([self._tokenizer.encode(plain(text, 2000)).ids], dtype=np.int64)
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        by_token = self._session.run(None, {name: known[name] for name in self._inputs})[0][0]
        mean: Vector = by_token.mean(axis=0, dtype=np.float32)
        return mean / np.linalg.norm(mean)

    def vectors(self, pairs: Sequence[tuple[str, str]]) -> "Vector":
        """Two vectors for each pair of texts. Recent texts are not embedded again."""
        import numpy as np

        rows = [self._cached_vector(text) for pair in pairs for text in pair]
        return np.array(rows, np.float32).reshape(len(pairs), 2, self._width)

    def similarities(self, vectors: "Vector", query: str) -> list[float]:
        """For each pair, the higher of its two cosines with the query."""
        import numpy as np

        # Unlike `@`, this never starts work on the other cores.
        cosines = np.einsum("ijk,k->ij", vectors, self._vector(query))
        best: list[float] = cosines.max(axis=1).tolist()
        return best


_load = cache(EmbeddingModel)


def load_model(policy: Policy) -> EmbeddingModel:
    """The policy's model, which a process loads once. Never downloads. Raises PolicyError."""
    folder = model_folder(policy)
    try:
        return _load(folder)
    except Exception as error:  # The libraries' errors share no narrower class.
        require_model(policy)
        reason = plain(str(error), 200)
        raise _unusable(policy, f"the search model in {folder} does not load ({reason})") from None

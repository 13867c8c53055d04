"""Fetches a policy's search model, for `toolcell build`. Nothing else downloads one."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from toolcell.catalog import embedding
from toolcell.cli.failures import CommandError
from toolcell.cli.terminal import print_note
from toolcell.policy import Policy, PolicyError

# Search was measured with this commit of the default model.
_REVISIONS = {embedding.DEFAULT_MODEL: "751bff37182d3f1213fa05d7196b954e230abad9"}


def _download(name: str, folder: Path) -> None:
    """Raises CommandError."""
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        model = hub.model_info(name, revision=_REVISIONS.get(name))
        offered = {file.rfilename for file in model.siblings or ()}
        if weights := [file for file in embedding.WEIGHT_FILES if file in offered]:
            for file in (embedding.TOKENIZER_FILE, weights[0]):
                hub.hf_hub_download(name, file, revision=model.sha, local_dir=folder)
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower class.
        reason = str(error).strip().partition("\n")[0]
        raise CommandError(
            f"cannot download the search model {name} ({reason}); "
            "check the name and the network, or set search_model to a folder"
        ) from None
    if not weights:
        raise CommandError(
            f"the search model {name} has none of {', '.join(embedding.WEIGHT_FILES)}; "
            "name one that was exported to ONNX"
        )


def prepare_model(policy: Policy) -> Path:
    """The folder of a model that loads. Raises CommandError or PolicyError."""
    embedding.require_extra(policy)
    folder = embedding.model_folder(policy)
    if name := embedding.hub_name(policy):
        with contextlib.suppress(PolicyError):
            embedding.load_model(policy)
            return folder
        print_note(f"Downloading the search model {name}.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Moved into place in one step, so that a service never finds half of it.
        with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
            _download(name, Path(partial, "model"))
            shutil.rmtree(folder, ignore_errors=True)
            Path(partial, "model").rename(folder)
    embedding.load_model(policy)
    return folder

"""A Hugging Face folder that an online run writes again and again, for a sampler to load."""

import json
from collections.abc import Iterable
from pathlib import Path

from jaxcp.checkpoints.atomic import remove, replacing
from jaxcp.checkpoints.export import merged_with_base, write_model
from jaxcp.errors import UserError
from jaxcp.hf.hub import read_json
from jaxcp.hf.saved_model import SavedModel
from jaxcp.hf.weights.tensor_files import Tensors
from jaxcp.hf.weights.writing import as_published

# It has the names of the files that may be replaced, and the step of the weights, or null while they are being changed.
_MARKER = "jaxcp.json"
_SCRATCH = ".jaxcp-sampler"


def require_replaceable(folder: Path, protected: Iterable[Path]) -> None:
    """`protected` are the models that the run reads, and the one that it ends with."""
    if folder.resolve() in [path.resolve() for path in protected]:
        raise UserError(f"{folder} is the model that this run starts from or ends with. Give another folder.")
    if folder.exists() and not (folder / _MARKER).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and save_model did not write it. Give another, or delete it.")


def write_for_sampler(folder: Path, model: SavedModel, tensors: Tensors, merge: bool, step: int) -> None:
    """The old files stay until the new ones are complete. Files of the user's stay for good."""
    marker = folder / _MARKER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not marker.exists():
            marker.write_text(json.dumps({"step": None, "files": []}))
        with replacing(folder, folder / _SCRATCH) as new:
            _write(new, model, tensors, merge)
            names = {path.name for path in new.iterdir()}
            ours = names.union(read_json(marker).get("files", ()))
            marker.write_text(json.dumps({"step": None, "files": sorted(ours)}))
            for path in [path for path in folder.iterdir() if path.name in ours]:
                remove(path)
        marker.write_text(json.dumps({"step": step, "files": sorted(names)}))
    except OSError as error:
        raise UserError(f"Can't write {folder}: {error.strerror}.") from None


def _write(folder: Path, model: SavedModel, tensors: Tensors, merge: bool) -> None:
    config, base = model.config, model.pretrained
    if not (merge and config.lora and base):
        return model.write(folder, tensors)
    model.write_description(adapter := folder / "adapter")
    tensors = as_published(adapter, tensors, {})
    tensors = merged_with_base(adapter, tensors, str(base.folder), base.digest, config.save_dtype, config.dtype)
    write_model(folder, adapter, tensors, config.save_dtype, is_merged=True)
    remove(adapter)

"""A Hugging Face folder that an online run writes again and again, for a sampler to load."""

import json
from pathlib import Path

from jaxcp.checkpoints.atomic import remove
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.commands.export import Export
from jaxcp.commands.job import Job
from jaxcp.errors import UserError
from jaxcp.hf.hub import read_json
from jaxcp.hf.saved_model import SavedModel
from jaxcp.hf.tensor_files import Tensors
from jaxcp.hf.weights_out import as_published

# It has the names of the files that may be replaced, and the step of the weights, or null while they are being changed.
_MARKER = "jaxcp.json"
_SCRATCH = ".jaxcp-sampler"


def require_replaceable(folder: Path, job: Job, run: RunFolder) -> None:
    sources = [files.folder for files in (job.pretrained, job.adapter) if files]
    if folder.resolve() in [path.resolve() for path in (*sources, run.model)]:
        raise UserError(f"{folder} is the model that this run starts from or ends with. Give another folder.")
    if folder.exists() and not (folder / _MARKER).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and save_model did not write it. Give another, or delete it.")


def write_for_sampler(folder: Path, model: SavedModel, tensors: Tensors, merge: bool, step: int) -> None:
    """The old files stay until the new ones are whole. Files of the user's stay for good."""
    marker, scratch = folder / _MARKER, folder / _SCRATCH
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not marker.exists():
            marker.write_text(json.dumps({"step": None, "files": []}))
        remove(scratch)
        scratch.mkdir()
        if merge and model.config.lora and (base := model.pretrained):
            model.write_description(description := scratch / "adapter")
            export = Export(scratch / "model", model.config.save_dtype, True, str(base.folder), model.config.dtype)
            export.write(description, as_published(description, tensors, {}), base.digest)
        else:
            model.write(scratch / "model", tensors)
        old, new = set(read_json(marker).get("files", ())), {path.name for path in (scratch / "model").iterdir()}
        marker.write_text(json.dumps({"step": None, "files": sorted(old | new)}))
        for path in [path for path in folder.iterdir() if path.name in old | new]:
            remove(path)
        for name in new:
            (scratch / "model" / name).rename(folder / name)
        marker.write_text(json.dumps({"step": step, "files": sorted(new)}))
        remove(scratch)
    except OSError as error:
        raise UserError(f"Can't write {folder}: {error.strerror}.") from None

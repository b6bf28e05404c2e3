"""From a run's folder to a Hugging Face folder, a tensor at a time and with no devices."""

import shutil
from pathlib import Path

from jaxcp.checkpoints.atomic import half_moved, replacing
from jaxcp.checkpoints.buckets import commits, mirror
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.checkpoints.manifest import DESCRIPTION, PASS_THROUGH, read_manifest
from jaxcp.checkpoints.migration import UNRECORDED, same_weights
from jaxcp.checkpoints.names import MANIFEST, STATE
from jaxcp.checkpoints.tensors import StoredTensors
from jaxcp.errors import UserError
from jaxcp.hf.hub import (
    ADAPTER_CONFIG,
    DESCRIPTION_FILES,
    IN_NF4,
    WEIGHT_FILES,
    copy_files,
    locate,
    read_json,
    write_json,
)
from jaxcp.hf.weights.digests import WeightFiles
from jaxcp.hf.weights.merging import Merge
from jaxcp.hf.weights.quantized import index, unrounded
from jaxcp.hf.weights.tensor_files import Tensors, tensors_of
from jaxcp.hf.weights.writing import BASE_CONFIG, as_published, cast, write_weights

_SCRATCH = ".jaxcp-export"


def weights_to_export(run: RunFolder, out: Path) -> list[Path]:
    """To try in turn. `run` may also be one checkpoint. `out` may hold only what an interrupted export left."""
    mirror.outline(run.path)
    commits.outline_export(out)
    if out.exists() and not (out.is_dir() and set(out.iterdir()) <= {out / _SCRATCH, *half_moved(out / _SCRATCH)}):
        raise UserError(f"{out} already exists and is not an empty folder. Give another, or delete it.")
    if (run.path / MANIFEST).exists() or (run.path / STATE).exists():
        return [run.path]
    if candidates := run.newest_weights():
        return candidates
    raise UserError(f"{run.path} has no checkpoint. Give the output_dir of a run that has saved one, or a checkpoint.")


def export_weights(run: RunFolder, weights: Path, out: Path, dtype: str, merge: bool, base: str | None) -> str | None:
    """Returns what it was merged into. Where the folder no longer has the run's types, nothing is rounded."""
    if dtype == "auto":
        dtype = run.setting(weights, "save_dtype") or "auto"
    tensors: Tensors
    if weights == run.model:
        mirror.fetch(weights)
        stem = "adapter_model" if (weights / ADAPTER_CONFIG).exists() else "model"
        description, tensors = weights, tensors_of(index(weights, stem))
    else:
        description, tensors = weights / DESCRIPTION, _checkpoint_tensors(weights, rounded=dtype == "auto")
    if merge:
        if not (description / ADAPTER_CONFIG).exists():
            raise UserError("--merge is for a run with model.lora, and this one trained the whole model. Leave it out.")
        computed, digest = run.setting(weights, "dtype") or "float32", run.identity(weights).digest
        tensors = merged_with_base(description, tensors, base, digest, dtype, computed)
    out = out.resolve()
    with replacing(out, out / _SCRATCH if out.exists() else out.with_name(f".{out.name[:50]}{_SCRATCH}")) as new:
        write_model(new, description, tensors, dtype, merge)
        if name := describe_base(description, base) if merge else None:
            write_json(new / "merged_into.json", {"base": name, "digest": digest})
    commits.send_export(out)
    return name


def _checkpoint_tensors(folder: Path, rounded: bool) -> Tensors:
    manifest, description = read_manifest(folder), folder / DESCRIPTION
    dtypes = {name: kind for stack in manifest.stacks.values() for name, kind in stack.dtypes.items()}
    tensors = cast(StoredTensors(folder, manifest).each(), lambda name: dtypes[name] if rounded else "float32")
    pass_through = index(description, PASS_THROUGH) if any(description.glob(f"{PASS_THROUGH}*")) else {}
    return as_published(description, tensors, pass_through)


def merged_with_base(
    description: Path, adapter: Tensors, base: str | None, digest: str | None, save_dtype: str, compute_dtype: str
) -> Tensors:
    """`base` takes the place of the model that the adapter names. It must have the weights of `digest`."""
    settings, fields = read_json(description / ADAPTER_CONFIG), read_json(_model_config(description))
    name = base or settings["base_model_name_or_path"]
    revision = None if base else settings.get("revision")
    folder = locate("The base model (--base)", name, (*WEIGHT_FILES, "config.json"), revision)
    if digest != UNRECORDED and not same_weights(digest, WeightFiles(folder).digest()):
        raise UserError(f"{name} has other weights than the adapter was trained on. Name those with --base.")
    files = index(folder)
    if save_dtype != "auto" or compute_dtype == "float32":
        files = {name: unrounded(tensor) for name, tensor in files.items()}
    in_nf4 = read_json(description / IN_NF4)["tensors"] if (description / IN_NF4).exists() else ()
    return Merge(settings, fields, set(in_nf4)).tensors(files, adapter)


def describe_base(description: Path, base: str | None) -> str:
    """What an adapter is merged into."""
    name = base or read_json(description / ADAPTER_CONFIG)["base_model_name_or_path"]
    return name + ", rounded to NF4 as it was in training" * (description / IN_NF4).exists()


def write_model(folder: Path, description: Path, tensors: Tensors, dtype: str, is_merged: bool) -> None:
    copy_files(description, folder, DESCRIPTION_FILES if is_merged else (*DESCRIPTION_FILES, ADAPTER_CONFIG, IN_NF4))
    shutil.copyfile(_model_config(description), folder / "config.json")
    write_weights(folder, tensors, dtype)


def _model_config(description: Path) -> Path:
    return description / (BASE_CONFIG if (description / BASE_CONFIG).exists() else "config.json")

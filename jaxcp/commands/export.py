"""From a run's folder to a Hugging Face folder, a tensor at a time and with no devices."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock

from jaxcp.checkpoints.atomic import PARTIAL, publish, remove
from jaxcp.checkpoints.folder import RunFolder
from jaxcp.checkpoints.identity import UNRECORDED
from jaxcp.checkpoints.manifest import DESCRIPTION, MANIFEST, PASS_THROUGH, STATE, first_whole, read_manifest
from jaxcp.checkpoints.tensors import StoredTensors
from jaxcp.config.parse import parse_yaml
from jaxcp.errors import UserError, explaining_os_errors
from jaxcp.hf.adapter_files import merged, with_adapters_tables
from jaxcp.hf.digests import WeightFiles, same_weights
from jaxcp.hf.hub import ADAPTER_CONFIG, DESCRIPTION_FILES, WEIGHT_FILES, copy_files, locate, read_json
from jaxcp.hf.tensor_files import Tensors, index, tensors_of, unrounded
from jaxcp.hf.weights_out import BASE_CONFIG, as_published, cast, write_weights
from jaxcp.reporting.console import Console

_SCRATCH = ".jaxcp-export"
_MOVED = "moved"  # in the scratch folder: the names of the files that are being moved into place


@dataclass(frozen=True)
class Export:
    out: Path
    dtype: str  # `auto` rounds nothing that the run did not round
    merge: bool
    base: str | None  # in place of the one that the adapter names
    computed: str = "float32"  # the run's `model.dtype`

    @explaining_os_errors()
    def of_run(self, run: Path) -> None:
        console, folder = Console(), RunFolder(run, "RUN_DIR")
        if self.out.exists() and not (self.out.is_dir() and _is_free(self.out)):
            raise UserError(f"{self.out} already exists and is not an empty folder. Give another, or delete it.")
        candidates = [run] if (run / MANIFEST).exists() or (run / STATE).exists() else folder.newest_weights()
        if not candidates:
            raise UserError(
                f"{run} has no checkpoint. Give the output_dir of a run that has saved one, or a checkpoint."
            )

        def export(path: Path) -> Path:
            with console.working("exporting", str(path)):
                saved, computed = _types_of_run(folder, path)
                own = replace(self, dtype=saved if self.dtype == "auto" else self.dtype, computed=computed)
                description, tensors = (path, _saved_tensors(path)) if path == folder.model else own._read(path)
                own.write(description, tensors, folder.identity(path).digest if self.merge else None)
            return path

        console.say(f"exported   {first_whole(candidates, export, console.warn)} to {self.out}")

    def _read(self, path: Path) -> tuple[Path, Tensors]:
        manifest, description = read_manifest(path), path / DESCRIPTION
        tensors: Tensors = StoredTensors(path, manifest).each()
        # Format 1 has the source's types here, however the run computed.
        rounds = self.dtype == "auto" and manifest.format > 1
        dtypes = {name: kind for stack in manifest.stacks.values() for name, kind in stack.dtypes.items()}
        tensors = cast(tensors, lambda name: dtypes[name] if rounds else "float32")
        pass_through = index(description, PASS_THROUGH) if any(description.glob(f"{PASS_THROUGH}*")) else {}
        return description, as_published(description, tensors, pass_through)

    def write(self, description: Path, tensors: Tensors, base_digest: str | None) -> None:
        config = description / (BASE_CONFIG if (description / BASE_CONFIG).exists() else "config.json")
        if self.merge:
            tensors = self._merged(description / ADAPTER_CONFIG, read_json(config), tensors, base_digest)
        with _appearing_whole(self.out) as partial:
            copy_files(description, partial, DESCRIPTION_FILES if self.merge else (*DESCRIPTION_FILES, ADAPTER_CONFIG))
            shutil.copyfile(config, partial / "config.json")
            write_weights(partial, tensors, self.dtype)

    def _merged(self, config: Path, fields: dict[str, Any], adapter: Tensors, base_digest: str | None) -> Tensors:
        if not config.exists():
            raise UserError("--merge is for a run with model.lora, and this one trained the whole model. Leave it out.")
        settings = read_json(config)
        name = self.base or settings["base_model_name_or_path"]
        base = locate("The base model (--base)", name, WEIGHT_FILES, None if self.base else settings.get("revision"))
        if base_digest != UNRECORDED and not same_weights(base_digest, WeightFiles(base).digest()):
            raise UserError(f"{name} has other weights than the adapter was trained on. Name those with --base.")
        files = index(base)
        if self.dtype != "auto" or self.computed == "float32":
            files = {name: unrounded(tensor) for name, tensor in files.items()}
        return merged(with_adapters_tables(files, fields), adapter, settings, fields)


def _types_of_run(folder: RunFolder, weights: Path) -> tuple[str, str]:
    """`model.save_dtype` and `model.dtype`. Where the folder no longer has them, those that round nothing."""
    if weights != folder.model:
        config = read_manifest(weights).origin.config
        return config["model.save_dtype"], config["model.dtype"]
    with suppress(OSError, ValueError, LookupError, TypeError):
        model = parse_yaml((folder.path / "config.yaml").read_text(encoding="utf-8"), "config.yaml")["model"]
        return model["save_dtype"], model["dtype"]
    return "auto", "float32"


def _saved_tensors(model: Path) -> Tensors:
    return tensors_of(index(model, "adapter_model" if (model / ADAPTER_CONFIG).exists() else "model"))


def _is_free(out: Path) -> bool:
    """Whether the folder is empty, apart from what an interrupted export left in it."""
    return {path.name for path in out.iterdir()} <= {_SCRATCH, *_moved(out / _SCRATCH)}


def _moved(scratch: Path) -> list[str]:
    return (scratch / _MOVED).read_text(encoding="utf-8").splitlines() if (scratch / _MOVED).exists() else []


@contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    """A new folder is written beside its place and renamed. An existing one may be a mount point, so it is filled."""
    out, existed = out.resolve(), out.exists()
    scratch = out / _SCRATCH if existed else out.with_name(f".{out.name[:50]}{_SCRATCH}")
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(scratch / "lock", timeout=0):
            for name in set(_moved(scratch)) & {path.name for path in scratch.parent.iterdir() if existed}:
                remove(out / name)
            remove(partial := scratch / f"model{PARTIAL}")
            partial.mkdir()
            try:
                yield partial
                _move_files(partial, out) if existed else publish(partial, out)
            finally:
                if not (existed and _moved(scratch) and any(partial.iterdir())):  # else the next try needs the list
                    shutil.rmtree(scratch, ignore_errors=True)
    except filelock.Timeout:
        raise UserError(f"Another export is writing {out}. Wait for it, or give another folder.") from None
    except OSError as error:
        raise UserError(f"Can't write {out}: {error.strerror}.") from None


def _move_files(partial: Path, out: Path) -> None:
    """The configs go last, since a folder without one can't be loaded."""
    files = sorted(partial.iterdir(), key=lambda file: file.name in ("config.json", ADAPTER_CONFIG))
    (partial.parent / _MOVED).write_text("\n".join(file.name for file in files), encoding="utf-8")
    for file in files:
        file.rename(out / file.name)

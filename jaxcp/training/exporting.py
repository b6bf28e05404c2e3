"""From a run's folder to a Hugging Face folder, a tensor at a time and with no devices."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxcp.checkpoints.arrays import read_weights
from jaxcp.checkpoints.record import DESCRIPTION, RECORD, STATE, list_checkpoints, read_record
from jaxcp.checkpoints.writer import PARTIAL, publish
from jaxcp.errors import DamagedError, UserError
from jaxcp.hf.hub import DESCRIPTION_FILES
from jaxcp.hf.weights_in import stored_tensors
from jaxcp.hf.weights_out import Tensors, write_weights
from jaxcp.training.console import Console
from jaxcp.training.folder import RunFolder


def export_run(run: Path, out: Path, dtype: str | None) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not an empty folder. Give another OUT_DIR, or delete it.")
    console, folder = Console(), RunFolder(str(run))
    by_step = list_checkpoints(run)
    candidates = [run] if (run / RECORD).exists() or (run / STATE).exists() else list(by_step.values())
    if folder.state() == "finished" and folder.model.is_dir() and max(by_step, default=-1) < folder.last_step():
        dtypes, tensors = stored_tensors(folder.model)  # the run kept no checkpoint of its end
        _write(out, folder.model, tensors, dtypes, dtype)
        return console.say(f"exported   {folder.model} to {out}")
    if not candidates:
        raise UserError(f"{run} has no checkpoint. Give the output_dir of a run that has saved one, or a checkpoint.")
    for path in candidates:
        try:
            record = read_record(path)
            dtypes = {name: kind for stack in record.stacks.values() for name, kind in stack.dtypes.items()}
            _write(out, path / DESCRIPTION, read_weights(path, record), dtypes, dtype)
            return console.say(f"exported   {path} to {out}")
        except DamagedError as error:
            if path == candidates[-1]:
                raise
            console.warn(f"{error} Trying the one before it.")


def _write(out: Path, description: Path, tensors: Tensors, dtypes: dict[str, str], dtype: str | None) -> None:
    with _appearing_whole(out) as partial:
        for name in DESCRIPTION_FILES:
            if (description / name).is_file():
                shutil.copyfile(description / name, partial / name)
        write_weights(partial, tensors, dict.fromkeys(dtypes, dtype) if dtype else dtypes)


@contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # An empty folder that exists is filled, not replaced: it may be a mount point, or the working directory.
        with tempfile.TemporaryDirectory(PARTIAL, out.name, out if out.exists() else out.parent) as scratch:
            partial = Path(scratch, "model")
            partial.mkdir()
            yield partial
            if out.exists():
                for file in sorted(partial.iterdir(), key=lambda file: file.name == "config.json"):
                    file.rename(out / file.name)
            else:
                publish(partial, out)
    except OSError as error:
        raise UserError(f"Can't write {out}: {error.strerror}.") from None

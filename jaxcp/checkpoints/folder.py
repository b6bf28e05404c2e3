"""The run's folder. Only process 0 changes it, apart from the others' shards of a checkpoint.

run.json        marks the folder as a run's; see `Marker`
run.lock        held while a run writes here
config.yaml     the resolved config
metrics.jsonl
samples.jsonl   with generation.eval_samples
plot.png
tensorboard/    with train.report_to, as is wandb/
checkpoint-N/
profile/        with train.profile
model/          the trained model. It appears complete, at the end, and stays while the run is extended
"""

import fcntl
import filecmp
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import yaml
from pydantic import BaseModel

from jaxcp.checkpoints.atomic import publish, remove, replacing, set_aside
from jaxcp.checkpoints.buckets import commits, mirror
from jaxcp.checkpoints.buckets.run import BucketRun
from jaxcp.checkpoints.identity import ModelIdentity
from jaxcp.checkpoints.location import folder_for
from jaxcp.checkpoints.manifest import METRICS, list_checkpoints, read_manifest
from jaxcp.checkpoints.migration import UNRECORDED, base_digest
from jaxcp.checkpoints.names import PARTIAL
from jaxcp.config.parse import parse_yaml
from jaxcp.config.schema import Config
from jaxcp.errors import UserError
from jaxcp.hf.hub import IS_WEIGHT_FILE
from jaxcp.runtime.buckets.addresses import address_of, as_address

FORMAT = 1


class Marker(BaseModel):
    format: int
    finished: bool
    weights: str | None = UNRECORDED  # a digest of the source's; None from scratch
    model_step: int | None = None  # at which model/ was saved
    best_step: int | None = None  # whose weights it has, under `load_best_model_at_end`


class RunFolder(ExitStack):
    """Leaving its `with` block gives up the lock."""

    def __init__(self, output_dir: str | os.PathLike[str], key: str = "output_dir") -> None:
        super().__init__()
        self.path, self._held = folder_for(key, output_dir), False
        self._bucket: BucketRun | None = None  # in a run that writes there
        self.model, self.metrics, self.profile = (self.path / name for name in ("model", METRICS, "profile"))
        self._new_model, self._old_model = self.model.with_suffix(PARTIAL), self.path / ".jaxcp-old-model"
        self.plot, self.tensorboard = self.path / "plot.png", self.path / "tensorboard"
        self.samples = self.path / "samples.jsonl"
        self._config, self._marker, self._lock = (self.path / name for name in ("config.yaml", "run.json", "run.lock"))

    def refuse_if_busy(self) -> None:
        """For every process, before it joins the others: until then, a held lock can only be another run's."""
        if address_of(self.path):
            self._bucket = BucketRun(self.path)
            if not self._bucket.lease.is_free():
                raise self._busy()
            return
        with suppress(OSError), self._lock.open() as file:  # any other trouble shows when the lock is taken
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._busy() from None

    def open(self, config: Config, config_file: Path | None = None) -> None:
        """Refuse a folder whose contents the run would destroy unasked. A run's folder is locked; none is made."""
        mirror.outline(self.path)
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"output_dir is {self.path}, but {nearest} is not a folder that can be written to.")
        model = config.model
        inputs = (model.path, model.tokenizer, model.lora.path if model.lora else None, config.data.chat_template)
        names = map(os.path.expanduser, filter(None, inputs))
        self.protect(Path(name) for name in names if os.path.exists(name) or as_address("A model's path", name))
        if self.state() is not None:
            self._hold()
            return
        if config_file:  # a run may be repeated from the config that it wrote itself
            self.protect([config_file])
        present = [path.name for path in (*self._outputs(), *filter(os.path.lexists, self._views(config)))]
        if present and not config.train.overwrite_output_dir:
            raise self.occupied(f"{', '.join(present)}, which the run would replace")

    def protect(self, inputs: Iterable[Path]) -> None:
        """Even when asked to overwrite, a run does not delete what it reads."""
        ours = [path.resolve() for path in (*self._outputs(), *self.checkpoints().values())]
        for path in map(mirror.own, inputs):
            if any(path.resolve().is_relative_to(own) for own in ours):
                raise UserError(
                    f"The run reads {path}, and would replace it in output_dir {self.path}. Choose another output_dir."
                )

    def checkpoints(self) -> dict[int, Path]:
        return list_checkpoints(self.path)

    def state(self) -> str | None:
        """`finished` or `unfinished`; None for a folder that no run has marked."""
        if (marker := self._read_marker()) is None:
            return "unfinished" if self.checkpoints() and not self.model.exists() else None
        return "finished" if marker.finished or (self.model.exists() and not self.checkpoints()) else "unfinished"

    def model_step(self) -> int:
        """The step of `model`. If a kill kept it from the marker, it is that of the last line of the metrics, or 0."""
        if (marker := self._read_marker()) and marker.model_step is not None:
            return marker.model_step
        try:
            return json.loads(self.metrics.read_bytes().splitlines()[-1])["step"]
        except (OSError, ValueError, LookupError, TypeError):
            return 0

    def newest_weights(self) -> list[Path]:
        """The checkpoints and `model`, to try in turn. Its own checkpoint comes before it, as that isn't rounded.

        A model that was chosen as the best stands for the whole run up to its end.
        """
        checkpoints = self.checkpoints()
        if not self.model.is_dir() or self.state() is None:
            return list(checkpoints.values())
        end, marker = self.model_step(), self._read_marker()
        own = marker.best_step if marker and marker.best_step else end
        first = [path for step, path in checkpoints.items() if step > end or step == own]
        return [*first, self.model, *(path for path in checkpoints.values() if path not in first)]

    def identity(self, weights: Path) -> ModelIdentity:
        """Of the model that one of `newest_weights` was trained from."""
        if weights != self.model:
            return ModelIdentity.of_checkpoint(weights, read_manifest(weights))
        marked = marker.weights if (marker := self._read_marker()) else UNRECORDED
        digest = base_digest(marked, self.checkpoints().values(), read_manifest)
        return ModelIdentity.of_saved_model(weights, self.setting(weights, "path"), digest)

    def setting(self, weights: Path, key: str) -> Any:
        """The value of `model.KEY` under which one of `newest_weights` was trained, or None if that is lost."""
        if weights != self.model:
            return read_manifest(weights).origin.config[f"model.{key}"]
        with suppress(OSError, ValueError, LookupError, TypeError):  # the model is no less complete without this file
            return parse_yaml(self._config.read_text(encoding="utf-8"), str(self._config))["model"][key]
        return None

    def occupied(self, by: str, remedy: str = "") -> UserError:
        return UserError(
            f"output_dir {self.path} already holds {by}. {remedy}Choose another output_dir, "
            "or set train.overwrite_output_dir=true."
        )

    def start(
        self, resolved: Config, weights: str | None, checkpoint: Path | None = None, continues: bool = False
    ) -> None:
        """Put the folder back to `checkpoint`, or to nothing. It may be cut off at any point, and called again.

        If the run `continues` from a checkpoint of its own, the others stay, and so does `model`.
        """
        with self.writing():
            if not self._held:
                self.path.mkdir(parents=True, exist_ok=True)
                self._hold()
                if self.state() is not None and not resolved.train.overwrite_output_dir:
                    raise self.occupied("a run that began while this one was starting")
            for path in list(self.path.glob(f"checkpoint-*{PARTIAL}")):
                remove(path)
                if not (whole := path.with_suffix("")).exists():  # a bucket has it under that name
                    commits.delete(whole)
            if not continues:
                for path in (*reversed(self.checkpoints().values()), self._old_model):
                    remove(path)
            self.mark(finished=False)
            for path in (self._new_model, self.metrics) if continues else (self._new_model, self.model, self.metrics):
                remove(path)
            self.mark(weights=weights)
            if checkpoint is None:
                for path in (self.profile, *self._views(resolved)):
                    remove(path)
                self.metrics.touch()
            else:
                shutil.copyfile(mirror.fetch(checkpoint) / METRICS, self.metrics)
            settings = resolved.model_dump(exclude={"launch"})
            self._replace(self._config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
            if self._bucket:
                self._bucket.start()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Can't write to output_dir {self.path}: {error.strerror}.") from None

    @contextmanager
    def writing_model(self, step: int, best_step: int | None = None) -> Iterator[Path]:
        """An earlier `model` gives way only when the new one is complete."""
        with self.writing():
            try:
                with replacing(self.model, self._new_model, self._old_model) as new:
                    yield new
                commits.send_model(self.model)
                self.mark(model_step=step, best_step=best_step)
            finally:
                self.finish_replacing_model()

    def finish_replacing_model(self) -> None:
        """Put the earlier model back if no new one came. Otherwise move the user's files over, and delete the rest."""
        if not self._old_model.is_dir():
            return
        if not self.model.exists():
            self._old_model.rename(self.model)
            return
        if not self._old_model.is_symlink():  # then the folder that it leads to is the user's, and stays as it is
            for file in list(self._old_model.iterdir()):
                new = self.model / file.name
                if IS_WEIGHT_FILE.fullmatch(file.name) or _same_content(file, new):
                    continue
                kept = set_aside(file, "previous") if os.path.lexists(new) else file  # the user may have edited it
                kept.rename(self.model / kept.name)
        remove(self._old_model)

    def log(self, line: str) -> None:
        if self._bucket:
            self._bucket.lease.require_held()
        with self.writing(), self.metrics.open("a", encoding="utf-8") as file:
            file.write(line)

    def finish(self) -> None:
        with self.writing():
            if self._bucket:
                self._bucket.send_logs()
            self.mark(finished=True)

    def _views(self, config: Config) -> list[Path]:
        return [self.plot, self.tensorboard] if "tensorboard" in config.train.report_to else [self.plot]

    def _outputs(self) -> list[Path]:
        ours = self.model, self._new_model, self._old_model, self.metrics, self.profile, self._config, self._marker
        return [path for path in (*ours, self.samples) if os.path.lexists(path)]

    def _hold(self) -> None:
        with self.writing():
            try:
                if self._bucket and not self._bucket.lease.take():
                    raise self._busy()
                lock = self._bucket.held() if self._bucket else filelock.FileLock(self._lock, timeout=0.2)
                self.enter_context(lock)  # the wait is for another's `refuse_if_busy`
            except filelock.Timeout:
                raise self._busy() from None
        self._held = True

    def _busy(self) -> UserError:
        return UserError(f"Another run is writing to output_dir {self.path}. Stop it, or choose another.")

    def mark(self, **changes: Any) -> None:
        marker = self._read_marker() or Marker(format=FORMAT, finished=False)
        self._replace(self._marker, marker.model_copy(update=changes).model_dump_json() + "\n")

    def _read_marker(self) -> Marker | None:
        try:
            marker = Marker.model_validate_json(self._marker.read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            return None
        if marker.format > FORMAT:
            raise UserError(f"{self.path} has format {marker.format}, and this jaxcp reads {FORMAT}. Upgrade it.")
        return marker

    def _replace(self, path: Path, text: str) -> None:
        partial = path.with_name(path.name + PARTIAL)
        partial.write_text(text, encoding="utf-8")
        commits.send(path, partial)
        publish(partial, path)


def _same_content(one: Path, other: Path) -> bool:
    if one.is_dir() and other.is_dir():
        return all(_same_content(inner, other / inner.name) for inner in one.iterdir())
    return one.is_file() and other.is_file() and filecmp.cmp(one, other)

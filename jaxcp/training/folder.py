"""The run's folder.

run.json        {"format": 1, "finished": …}: marks the folder as a run's
run.lock        held while a run writes here
config.yaml     the resolved config
metrics.jsonl
profile/        with train.profile
model/          the trained model; it appears whole, at the end
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock
import yaml

from jaxcp.config.schema import Config
from jaxcp.errors import UserError

FORMAT = 1


class RunFolder:
    def __init__(self, config: Config, config_file: Path | None = None) -> None:
        """Refuses a folder whose contents the run would destroy unasked. Nothing is written yet."""
        self.path, self._overwrite = Path(os.path.expanduser(config.output_dir)), config.train.overwrite_output_dir
        self.model, self.metrics, self.profile = (self.path / name for name in ("model", "metrics.jsonl", "profile"))
        self._config, self._marker, self._partial = (
            self.path / name for name in ("config.yaml", "run.json", "model.partial")
        )
        self._outputs = (self.model, self._partial, self.metrics, self.profile, self._config)
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"output_dir is {self.path}, but {nearest} is not a folder that can be written to.")
        self.protect(Path(os.path.expanduser(name)) for name in (config.model.path, config.model.tokenizer) if name)
        if config_file and self._state() is None:  # a run may be repeated from the config that it wrote itself
            self.protect([config_file])
        self._refuse_to_overwrite()

    def protect(self, inputs: Iterable[Path]) -> None:
        """Even when asked to overwrite, a run does not delete what it reads."""
        ours = [path.resolve() for path in (*self._outputs, self._marker) if os.path.exists(path)]
        for path in inputs:
            if any(path.resolve().is_relative_to(own) for own in ours):
                raise UserError(
                    f"The run reads {path}, and would replace it in output_dir {self.path}. Choose another output_dir."
                )

    @contextmanager
    def writing(self, resolved: Config, warn: Callable[[str], None]) -> Iterator[None]:
        """Hold the folder for a run, which is marked as finished if the block ends well."""
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(self.path / "run.lock", blocking=False))
                self._refuse_to_overwrite()  # another run may have finished here since the first look
                if self._state() == "unfinished":
                    warn(f"{self.path} holds an unfinished run, which this one replaces.")
                self._start(resolved)
            except filelock.Timeout:
                raise UserError(
                    f"Another run is writing to output_dir {self.path}. Stop it, or choose another."
                ) from None
            except OSError as error:
                raise UserError(f"Can't write to output_dir {self.path}: {error.strerror}.") from None
            yield
            self._mark(finished=True)

    @contextmanager
    def writing_model(self) -> Iterator[Path]:
        yield self._partial
        self._partial.rename(self.model)

    def _start(self, resolved: Config) -> None:
        for path in self._outputs:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self._mark(finished=False)
        self._config.write_text(
            yaml.safe_dump(resolved.model_dump(), sort_keys=False, allow_unicode=True), encoding="utf-8"
        )

    def _refuse_to_overwrite(self) -> None:
        state, present = self._state(), [path.name for path in (*self._outputs, self._marker) if os.path.lexists(path)]
        if present and state != "unfinished" and not self._overwrite:
            holds = "a finished run" if state == "finished" else f"{', '.join(present)}, which the run would replace"
            raise UserError(
                f"output_dir {self.path} already holds {holds}. Choose another output_dir, "
                "or set train.overwrite_output_dir=true."
            )

    def _mark(self, finished: bool) -> None:
        partial = self._marker.with_suffix(".json.partial")
        partial.write_text(json.dumps({"format": FORMAT, "finished": finished}) + "\n")
        partial.replace(self._marker)

    def _state(self) -> str | None:
        """None for a folder that no run has marked."""
        try:
            marker = json.loads(self._marker.read_bytes())
            return "finished" if marker["finished"] or self.model.exists() else "unfinished"
        except (OSError, ValueError, KeyError, TypeError):
            return None

"""The run's folder.

run.json        {"format": 1, "finished": …}: marks the folder as a run's
config.yaml     the resolved config
metrics.jsonl
model/          the trained model; it appears whole, at the end
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from jaxcp.config.schema import Config
from jaxcp.errors import UserError

FORMAT = 1


class RunFolder:
    def __init__(self, config: Config) -> None:
        """Refuses a folder whose contents the run would destroy unasked. Nothing is written yet."""
        self.path = Path(os.path.expanduser(config.output_dir))
        self.model, self.metrics = self.path / "model", self.path / "metrics.jsonl"
        self._config, self._marker, self._partial = (
            self.path / "config.yaml",
            self.path / "run.json",
            self.path / "model.partial",
        )
        self._ours = (self.model, self._partial, self.metrics, self._config, self._marker)
        self._check_writable()
        self.protect(Path(os.path.expanduser(name)) for name in (config.model.path, config.model.tokenizer) if name)
        self._was = self._state()
        present = [path.name for path in self._ours if os.path.lexists(path)]
        if present and self._was != "unfinished" and not config.train.overwrite_output_dir:
            holds = (
                "a finished run" if self._was == "finished" else f"{', '.join(present)}, which the run would replace"
            )
            raise UserError(
                f"output_dir {self.path} already holds {holds}. Choose another output_dir, "
                "or set train.overwrite_output_dir=true."
            )

    @property
    def held_unfinished_run(self) -> bool:
        return self._was == "unfinished"

    def protect(self, inputs: Iterable[Path]) -> None:
        """Even when asked to overwrite, a run does not delete what it reads."""
        ours = [path.resolve() for path in self._ours if os.path.exists(path)]
        for path in inputs:
            if any(path.resolve().is_relative_to(own) for own in ours):
                raise UserError(
                    f"The run reads {path}, and would replace it in output_dir {self.path}. Choose another output_dir."
                )

    def begin(self, resolved: Config) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for path in (self.model, self._partial, self.metrics, self._config):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self._mark(finished=False)
        self._config.write_text(
            yaml.safe_dump(resolved.model_dump(), sort_keys=False, allow_unicode=True), encoding="utf-8"
        )

    @contextmanager
    def writing_model(self) -> Iterator[Path]:
        yield self._partial
        self._partial.rename(self.model)

    def finish(self) -> None:
        self._mark(finished=True)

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

    def _check_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"output_dir is {self.path}, but {nearest} is not a folder that can be written to.")

"""The commands as one object, in the habits of `transformers.Trainer`."""

import copy
import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from jaxcp.commands.generate import Generations, run_generation
from jaxcp.commands.inspect import run_inspection
from jaxcp.commands.predict import Predictions, run_scoring
from jaxcp.commands.train import run_training
from jaxcp.commands.verify import Verdict, run_verification
from jaxcp.config.load import ConfigSource, config_file, load_config
from jaxcp.config.schema import Config
from jaxcp.data.files.in_memory import write_rows
from jaxcp.data.prompts import as_prompts
from jaxcp.errors import UserError
from jaxcp.loop.callbacks import Callback
from jaxcp.loop.distributed import joined
from jaxcp.loop.loop import TrainResult
from jaxcp.loop.metrics import Line
from jaxcp.loop.online import OnlineRun
from jaxcp.loop.run import open_run
from jaxcp.loop.starting import open_loop
from jaxcp.objectives.function import LossFunction

if TYPE_CHECKING:
    from jaxcp.loop.reporting.plots import Picture

Dataset = Iterable[Any]
RewardFunction = Callable[..., Any] | str

_COLUMNS = {"text", "input_ids", "messages", "prompt", "prompt_ids", "chosen"}

# Methods of `transformers.Trainer` that a subclass would override to change what is trained.
_NEVER_CALLED = (
    *("compute_loss", "training_step", "prediction_step", "get_batch_samples", "get_train_dataloader"),
    *("get_eval_dataloader", "_get_train_sampler", "create_optimizer", "create_scheduler"),
    *("create_optimizer_and_scheduler", "get_decay_parameter_names"),
)


class Trainer:
    """It holds no weights between calls: they are in `output_dir`. So trainers on different meshes can take turns.

    Args:
        config: A YAML file, a preset's name, or a mapping with the same keys.
        overrides: Strings such as `"mesh.cp=4"`.
        train_dataset, eval_dataset: Lists of records or `datasets.Dataset`s, in place of `data.train` and `data.eval`.
            `eval_dataset` may be a mapping from names to such sets.
        callbacks: Objects with any of the methods of `jaxcp.Callback`.
        loss: A function from `jaxcp.Labels` to `jaxcp.Mean`, in place of a built-in objective.
        reward_funcs: As in TRL. With any, GRPO samples its rollouts from the records' prompts.
        rollout_func: Your own agent loop, from a step's records and the run to their `rollouts`.
        tools: Functions that the model may call, with the type hints and docstrings that `transformers` asks for.
    """

    def __init__(
        self,
        config: ConfigSource,
        *overrides: str,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        callbacks: Sequence[Callback] = (),
        loss: LossFunction | None = None,
        reward_funcs: RewardFunction | Sequence[RewardFunction] = (),
        rollout_func: Callable[..., Any] | None = None,
        tools: Sequence[Callable[..., Any] | str] = (),
    ) -> None:
        if never := [name for name in _NEVER_CALLED if hasattr(self, name)]:
            raise UserError(
                f"{type(self).__name__} has {' and '.join(never)}, which jaxcp would never call: its step is one "
                "compiled program. Give a loss of your own as Trainer(loss=…), or set data.weight_column."
            )
        self._source, self._overrides, self._loss = copy.deepcopy(config), overrides, loss
        rewards = reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        self._sampling: dict[str, Any] = {"reward_funcs": rewards, "rollout_func": rollout_func, "tools": tools}
        self._data = _as_files(train=train_dataset, eval=eval_dataset)
        self._callbacks = [callback() if isinstance(callback, type) else callback for callback in callbacks]
        self._online: Callable[[], OnlineRun | None] = lambda: None  # weak, so that a run can be dropped
        # A run that this one would overwrite is not its own.
        self._has_run = not self._config(trains=False).train.overwrite_output_dir

    def train(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None = None) -> TrainResult:
        """Train, or continue, and save `output_dir/model`."""
        return run_training(self._to_run(resume_from_checkpoint), config_file(self._source), self._callbacks)

    def online(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None = None) -> OnlineRun:
        """Start or continue a run that is handed each step's records, and keeps its weights on the devices."""
        config = self._config()
        if config.train.max_steps < 1:
            raise UserError("An online run has no epochs, so its schedule needs train.max_steps. Set that.")
        if config.objective.samples:
            raise UserError("An online run is given its rewards with its records. For reward functions, call train().")
        if config.data.train:
            raise UserError("An online run trains only on the records that step() is given. Set data.train=null.")
        resources, config = ExitStack(), self._to_run(resume_from_checkpoint)
        loop = resources.enter_context(open_loop(config, config_file(self._source), self._callbacks, online=True))
        self._online = weakref.ref(online := OnlineRun(resources, loop))
        return online

    def evaluate(self, eval_dataset: Dataset | None = None) -> Line:
        """The metrics of an evaluation, with the newest weights."""
        return run_scoring(self._scoring(eval_dataset), write=False, use_run=self._has_run).metrics

    def predict(self, test_dataset: Dataset | None = None) -> Predictions:
        """Also each label's log-probability and argmax, in `output_dir/predictions.jsonl`."""
        return run_scoring(self._scoring(test_dataset), write=True, use_run=self._has_run)

    def generate(self, records: Dataset | None = None) -> Generations:
        """Continue each prompt with the newest weights, into `output_dir/generations.jsonl`. A string is a prompt."""
        return run_generation(self._scoring(as_prompts(records)), use_run=self._has_run)

    def inspect(self, documents: int = 3, whole: bool = False, line: int | None = None) -> None:
        run_inspection(self._config(trains=False), documents, whole, line)

    def verify(self, steps: int = 2) -> Verdict:
        return run_verification(self._config(), steps)

    def draw_batch(self, step: int = 1) -> "Picture":
        """A matplotlib figure of how that step's documents, labels and padding lie on the mesh."""
        from jaxcp.loop.reporting.plots import draw_batch

        if step < 1:
            raise UserError(f"step is {step}. Steps count from 1.")
        config = self._config().changed(data={"dispatch": False})
        with joined(config) as dist:
            run = open_run(config, dist.mesh(config.mesh), dist, splits=("train",))
        loader, cp = run.training_loader(), run.engine.cp
        dp, _, tp = cp.mesh.shape.values()
        return draw_batch(loader.whole_batch(loader.row_numbers(step - 1)), cp.layout, dp, tp)

    def _config(self, trains: bool = True, **data: Any) -> Config:
        return load_config(
            self._source, self._overrides, data=self._data | data, trains=trains, loss=self._loss, **self._sampling
        )

    def _to_run(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None) -> Config:
        config = self._config()
        if resume_from_checkpoint is not None:
            asked = resume_from_checkpoint if isinstance(resume_from_checkpoint, bool) else str(resume_from_checkpoint)
            config = config.changed(train={"resume_from_checkpoint": asked})
        self._has_run = True
        return config

    def _scoring(self, dataset: Dataset | None) -> Config:
        """Scoring reads its weights from `output_dir`, so an online run that is open puts its own there first."""
        config = self._config(trains=False, **_as_files(eval=dataset))
        if (online := self._online()) and not online.closed and online.global_step:
            online.save_checkpoint()
        return config


def _as_files(**datasets: Dataset | None) -> dict[str, Any]:
    files = {split: _sources(split, rows) for split, rows in datasets.items() if rows is not None}
    return files | ({"eval_fraction": None} if "eval" in files else {})


def _sources(split: str, rows: Dataset) -> Any:
    """A mapping from columns' names is a table, and not several sets."""
    if split != "eval" or not isinstance(rows, Mapping) or rows.keys() & _COLUMNS:
        return str(write_rows(f"{split}_dataset", rows))
    paths = {
        name: write_rows(f"eval_dataset[{re.sub(r'[^A-Za-z0-9]', '_', str(name))}]", x) for name, x in rows.items()
    }
    return [{"path": str(path), "name": name} for name, path in paths.items()]

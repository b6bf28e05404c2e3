"""The promise, checked: a config's real step on its mesh, against the same steps on one device."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from jaxcp.commands.job import Job, open_job
from jaxcp.commands.process import joined
from jaxcp.commands.reference import compute_reference, rows_of_steps, with_reference_files
from jaxcp.config.schema import Config
from jaxcp.data.completions.rows import SHORTEN
from jaxcp.errors import UserError
from jaxcp.formatting import amount
from jaxcp.models.weights import gathered_tensors
from jaxcp.reporting.console import Console
from jaxcp.reporting.summary import introduce
from jaxcp.runtime.memory import Need, device_capacity
from jaxcp.runtime.mesh import arrange
from jaxcp.training.optimizer import moments
from jaxcp.training.schedule import Schedule
from jaxcp.training.setup import Setup, set_up

# Relative. float32's rounding stays far below these; bfloat16's comes near them where a step has few labels.
TOLERANCES = {
    "float32": {"loss": 2e-5, "grad_norm": 2e-4, "gradient": 2e-3},
    "bfloat16": {"loss": 5e-3, "grad_norm": 5e-2, "gradient": 2e-1},
}
_FEWEST_LAYERS, _SHORTEST_ROW = 2, 16
_FAINT = 1e-3  # of the whole gradient. A tensor's below this is mostly rounding, and is measured against this


@dataclass(frozen=True)
class Difference:
    what: str
    on_mesh: float
    on_one_device: float
    error: float  # relative
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Verdict:
    """What `verify` returns."""

    differences: list[Difference]
    layers: int  # that were compared, which may be fewer than the config's
    seq_len: int

    @property
    def ok(self) -> bool:
        return all(difference.ok for difference in self.differences)


@dataclass(frozen=True)
class _Trace:
    steps: list[dict[str, float]]
    gradients: dict[str, np.ndarray]  # Adam's running mean of them, which every step has entered


def run_verification(config: Config, steps: int) -> Verdict:
    if steps < 1:
        raise UserError(f"--steps is {steps}. Give 1 or more.")
    with joined(config) as process:
        mesh, console = process.mesh(config.mesh), process.console
        if not config.train.average_tokens_across_devices:
            console.warn("train.average_tokens_across_devices=false makes dp matter by design. Verifying with true.")
            config = config.changed(train={"average_tokens_across_devices": True})
        job = open_job(config, mesh, process, splits=("train",))
        introduce(console, job.setup, job.rows)
        sharded, alone = _cut_to_fit(job, arrange(jax.local_devices(), 1, 1, 1))
        if sharded.config.data.seq_len != config.data.seq_len:
            job = replace(job, splits=replace(job, setup=sharded).reader.on_every_process(process, ("train",)))
        traces = [_trace(replace(job, setup=setup), steps) for setup in (sharded, alone)]
    # Another objective's loss is made of differences between log-probabilities, and may be near 0.
    least_loss = 0 if config.objective.type == "sft" else 1
    differences = list(_compare(traces[0], traces[1], TOLERANCES[alone.config.model.dtype], least_loss))
    verdict = Verdict(differences, len(alone.spec.layers), alone.config.data.seq_len)
    _describe(console, verdict, alone.config.model.dtype)
    return verdict


def _cut_to_fit(job: Job, one: Mesh) -> tuple[Setup, Setup]:
    """Both sides, with as much of the model as one device holds. Depth goes first, since length is what `cp` splits."""
    asked, process = job.setup, job.process
    config, source = asked.config, asked.source
    simplest = {"gradient_accumulation_steps": asked.batch_size, "gradient_checkpointing": True}
    kinds = [layer.without_window() for layer in source.spec.layers]
    fewest = max(_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in set(kinds)))  # one of each kind stays
    while True:
        with process.preparing("compiling", "both sides, to see whether they fit"):
            whole = config.changed(train=simplest, mesh={"cp": 1, "tp": 1, "fsdp": False, "ulysses": None})
            alone = set_up(whole, source, one, asked.trials)
            sharded = set_up(config, source, asked.mesh, asked.trials)
            too_large = not _fits(alone) or not _fits(sharded)
        if not process.cluster.highest(too_large)[0]:
            break
        if len(source.spec.layers) > fewest:
            source = replace(source, spec=source.spec.first_layers(max(len(source.spec.layers) // 2, fewest)))
        elif config.data.seq_len >= 2 * _SHORTEST_ROW:
            overlong = "split" if config.objective.type == "sft" else SHORTEN
            config = config.changed(data={"seq_len": config.data.seq_len // 2, "overlong": overlong})
            source = replace(source, image_tokens=source.image_tokens and config.data.seq_len)  # rows are packed anew
        else:
            with process.cluster.together():
                raise UserError(f"One device can't hold even {fewest} layers of this model, on the shortest rows.")
    if (source.spec, config.data) != (asked.spec, asked.config.data):
        process.say(
            f"cut        to {amount(len(source.spec.layers), 'layer')} and rows of {config.data.seq_len:,}, "
            "on both sides: the whole run doesn't fit one device"
        )
    return sharded, alone


def _fits(setup: Setup) -> bool:
    capacity = device_capacity(setup.mesh) or math.inf
    if (
        setup.weight_bytes_per_device + setup.gradient_bytes_per_device + setup.optimizer_bytes_per_device > capacity
    ):  # no need to compile
        return False
    return Need.of(setup.fitted(device_capacity(setup.mesh), tune=False)[1]).device <= capacity


def _trace(job: Job, steps: int) -> _Trace:
    """Each side computes its own reference, if the objective has one."""
    with tempfile.TemporaryDirectory(prefix="jaxcp-") as scratch:
        job = with_reference_files(job, Path(scratch))
        if job.config.objective.uses_reference:
            rows = rows_of_steps(job.training_feed(), steps)
            compute_reference(job, partial(job.compile_scorer, beside=0), job.first_weights, rows)
        return _take_steps(job, steps)


def _take_steps(job: Job, steps: int) -> _Trace:
    process, setup = job.process, job.setup
    where = f"on {amount(setup.mesh.size, 'device')}"
    program = job.compile_step(f"the step {where}")
    feed, found = job.training_feed(), []
    schedule = Schedule(job.config.train, feed.batches_per_epoch)
    # A new adapter's B is 0, which would hide all of A's gradient.
    state = setup.optimizer.start(job.first_weights(zeros=not job.config.model.lora))
    with feed.stream(range(min(steps, schedule.steps))) as batches:
        for number, batch in enumerate(batches, 1):
            with process.working("running", f"step {number} {where}"):
                state, (loss, norm, work, _) = program(state, batch, np.float32(schedule.learning_rate(number)))
                found.append({"loss": float(loss), "grad_norm": float(norm), "tokens": int(work.tokens)})
            with process.preparing():  # where a signal ends it
                process.say(f"step {number} {where}: loss {loss:.6f}")
    with process.working("gathering", "the gradients"):
        return _Trace(found, dict(gathered_tensors(moments(state.opt_state)["mu"])))


def _compare(mesh: _Trace, one: _Trace, tolerances: dict[str, float], least_loss: float) -> Iterator[Difference]:
    for number, (ours, theirs) in enumerate(zip(mesh.steps, one.steps, strict=True), 1):
        for key, value in ours.items():
            error = abs(value - theirs[key]) / (max(abs(theirs[key]), least_loss if key == "loss" else 0) or 1)
            yield Difference(f"{key} of step {number}", value, theirs[key], error, tolerances.get(key, 0))
    norms = {name: _norm(values) for name, values in one.gradients.items()}
    floor = _FAINT * math.hypot(*norms.values()) or 1
    errors = {name: _norm(mesh.gradients[name] - one.gradients[name]) / max(norms[name], floor) for name in norms}
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    what = f"gradient, worst of {len(errors)} tensors: {worst}"
    yield Difference(what, _norm(mesh.gradients[worst]), norms[worst], errors[worst], tolerances["gradient"])


def _norm(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum(dtype=np.float64))


def _describe(console: Console, verdict: Verdict, dtype: str) -> None:
    console.say(f"{'mesh':>12} {'one device':>12} {'difference':>11} {'tolerance':>10}")
    for row in verdict.differences:
        numbers = f"{row.on_mesh:12.7g} {row.on_one_device:12.7g} {row.error:11.1e} {row.tolerance:10.0e}"
        console.show((f"{numbers}  {row.what}", ""), ("" if row.ok else "  MISMATCH", "bold red"))
    console.say(
        f"The mesh {'gives' if verdict.ok else 'does NOT give'} one device's result, within {dtype}'s rounding."
    )
    if not verdict.ok and dtype != "float32":
        console.say("With few labels, or with experts, rounding alone can do this. model.dtype=float32 will tell.")

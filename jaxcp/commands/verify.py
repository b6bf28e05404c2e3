"""The promise, checked: a config's real step on its mesh, against the same steps on one device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jaxcp.config.schema import Config
from jaxcp.data.fitting import SHORTEN
from jaxcp.engine.build import make_engine
from jaxcp.engine.engine import Engine
from jaxcp.errors import UserError
from jaxcp.formatting import amount
from jaxcp.loop.distributed import joined
from jaxcp.loop.reference import with_references
from jaxcp.loop.reporting.console import Console
from jaxcp.loop.reporting.summary import introduce
from jaxcp.loop.run import Run, agreed_splits, open_run
from jaxcp.loop.schedule import Schedule
from jaxcp.models.weights import gathered_tensors
from jaxcp.runtime.memory import Need, device_capacity
from jaxcp.runtime.mesh import arrange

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
class Trace:
    steps: list[dict[str, float]]
    gradients: dict[str, np.ndarray]  # the optimizer's running mean of them, which every step has entered


def run_verification(config: Config, steps: int) -> Verdict:
    if steps < 1:
        raise UserError(f"--steps is {steps}. Give 1 or more.")
    if config.objective.samples:
        raise UserError("verify takes fixed batches, and this run samples. Verify it on the lines of `jaxcp generate`.")
    with joined(config) as dist:
        mesh, console = dist.mesh(config.mesh), dist.console
        if not config.train.average_tokens_across_devices:
            console.warn("train.average_tokens_across_devices=false makes dp matter by design. Verifying with true.")
            config = config.changed(train={"average_tokens_across_devices": True})
        run = open_run(config, mesh, dist, splits=("train",))
        introduce(console, run.engine, run.rows)
        sharded, alone = _cut_to_fit(run, arrange(jax.local_devices(), 1, 1, 1))
        if sharded.config.data.seq_len != config.data.seq_len:
            reader = replace(run.reader, config=sharded.config)
            run = replace(run, splits=agreed_splits(dist, reader, partial(reader.read, ("train",))))
        traces = [trace(replace(run, engine=engine), steps) for engine in (sharded, alone)]
    # Another objective's loss is made of differences between log-probabilities, and may be near 0.
    least_loss = 0 if config.objective.type == "sft" else 1
    differences = list(differences_between(traces[0], traces[1], TOLERANCES[alone.config.model.dtype], least_loss))
    verdict = Verdict(differences, len(alone.spec.layers), alone.config.data.seq_len)
    _describe(console, verdict, alone.config.model.dtype)
    return verdict


def _cut_to_fit(run: Run, one: Mesh) -> tuple[Engine, Engine]:
    """Both sides, with as much of the model as one device holds. Depth goes first, since length is what `cp` splits."""
    asked, dist = run.engine, run.dist
    config, source = asked.config, asked.source
    simplest = {"gradient_accumulation_steps": asked.batch_size, "gradient_checkpointing": True}
    kinds = [layer.without_window() for layer in source.spec.layers]
    fewest = max(_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in set(kinds)))  # one of each kind stays
    while True:
        with dist.preparing("compiling", "both sides, to see whether they fit"):
            whole = config.changed(train=simplest, mesh={"cp": 1, "tp": 1, "fsdp": False, "ulysses": None})
            alone = make_engine(whole, source, one, asked.trials)
            sharded = make_engine(config, source, asked.mesh, asked.trials)
            alone.trees = sharded.trees = asked.trees
            too_large = not _fits(alone) or not _fits(sharded)
        if not dist.cluster.highest(too_large)[0]:
            break
        if len(source.spec.layers) > fewest:
            source = replace(source, spec=source.spec.first_layers(max(len(source.spec.layers) // 2, fewest)))
        elif config.data.seq_len >= 2 * _SHORTEST_ROW:
            config = config.changed(data={"seq_len": config.data.seq_len // 2, "overlong": SHORTEN})
            source = replace(source, image_tokens=source.image_tokens and config.data.seq_len)  # rows are packed anew
        else:
            with dist.cluster.together():
                raise UserError(f"One device can't hold even {fewest} layers of this model, on the shortest rows.")
    if (source.spec, config.data) != (asked.spec, asked.config.data):
        dist.console.say(
            f"cut        to {amount(len(source.spec.layers), 'layer')} and rows of {config.data.seq_len:,}, "
            "on both sides: the whole run doesn't fit one device"
        )
    return sharded, alone


def _fits(engine: Engine) -> bool:
    capacity = device_capacity(engine.mesh)
    if sum(engine.bytes_per_device.values()) > (capacity or math.inf):  # no need to compile
        return False
    return Need.of(replace(engine).compile_step(capacity, tune=False)).device <= (capacity or math.inf)


def trace(run: Run, steps: int) -> Trace:
    """Each side computes its own reference, if the objective has one."""
    run = replace(run, engine=replace(run.engine))
    run.engine.make_room(run.splits["train"].trees)
    run = with_references(run, run.initial_weights, steps, cached=False)
    engine, console, where = run.engine, run.dist.console, f"on {amount(run.engine.mesh.size, 'device')}"
    run.compile_step(f"the step {where}")
    loader, found = run.training_loader(), []
    schedule = Schedule(run.config.train, loader.batches_per_epoch)
    engine.start(run.initial_weights(zeros=not run.config.model.lora))  # a B of 0 would hide all of A's gradient
    with loader.stream(range(min(steps, schedule.steps))) as batches:
        for number, batch in enumerate(batches, 1):
            with console.working("running", f"step {number} {where}"):
                loss, norm, work, _ = engine.step(batch, schedule.learning_rate(number))
                found.append({"loss": float(loss), "grad_norm": float(norm), "tokens": work.tokens})
            with run.dist.preparing():  # where a signal ends it
                console.say(f"step {number} {where}: loss {loss:.6f}")
    with console.working("gathering", "the gradients"):
        means = optax.tree.get_all_with_path(engine.state.opt_state, "mu")
        return Trace(found, {name: values for _, mean in means for name, values in gathered_tensors(mean)})


def differences_between(
    mesh: Trace, one: Trace, tolerances: dict[str, float], least_loss: float
) -> Iterator[Difference]:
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

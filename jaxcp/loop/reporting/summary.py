"""The summary that a command prints before it starts work."""

import json
import math
from collections.abc import Collection, Iterator
from functools import partial

import jax

from jaxcp.config.objective import ObjectiveConfig
from jaxcp.data.report import describe_prompts, describe_rows
from jaxcp.data.rows import Rows
from jaxcp.engine.engine import Engine
from jaxcp.engine.kernels import kernels_by_problem
from jaxcp.formatting import amount
from jaxcp.hf.config.rope import extended, full_attention_settings
from jaxcp.loop.reporting.console import Console
from jaxcp.loop.schedule import Schedule
from jaxcp.models.row import sharing_unsupported_reason
from jaxcp.models.spec import ModelSpec, is_sparse
from jaxcp.models.weights import named_weights
from jaxcp.runtime.mesh import any_device


def introduce(
    console: Console, engine: Engine, splits: dict[str, Rows], schedule: Schedule | None = None, prompts: bool = False
) -> None:
    steps = [describe_schedule(engine, schedule, "train" in splits)] if schedule else []
    describe = (
        partial(describe_prompts, new_tokens=engine.config.generation.max_new_tokens) if prompts else describe_rows
    )
    data = [line for split, rows in splits.items() for line in describe(split, rows)]
    reason = engine.config.objective.type == "sft" and sharing_unsupported_reason(engine.spec)
    if reason and any(rows.spans.sequences.any() for rows in splits.values()):
        data.append(f"           each sequence has its own copy of what it shares with others, since {reason}")
    for line in (*describe_engine(engine), *data, *steps):
        console.say(line)
    for warning in warnings(engine):
        console.warn(warning)


def describe_engine(engine: Engine) -> Iterator[str]:
    source, config, mesh = engine.source, engine.config, engine.mesh
    yield (
        f"model      {source.name or 'from scratch'}: {source.fields['model_type']}, "
        f"{amount(len(source.spec.layers), 'layer')}, {amount(engine.parameters, 'parameter')}, {config.model.dtype}"
    )
    if lora := config.model.lora:
        targets = lora.target_modules
        if isinstance(targets, str):  # a pattern for whole names, with the vision encoder's among them
            targets = sorted({module.rpartition(".")[2] for module in targets.split("|")})
        targets = [*targets, *(lora.target_parameters or ())]
        yield (
            f"lora       rank {lora.r}, alpha {lora.alpha:g}, on {', '.join(targets[:16])}: "
            f"{amount(engine.trained_parameters, 'parameter')} trained"
        )
        specs = [weight.spec for weight in named_weights(engine.abstract_model).values()]
        if names := sorted({spec.packing.name for spec in specs if spec.packing}):
            count = amount(sum(math.prod(spec.full_shape) for spec in specs if spec.packing), "frozen parameter")
            yield f"           {count} are held in {' and '.join(names)}"
        if lora.modules_to_save:
            yield f"           {', '.join(lora.modules_to_save)} are trained whole{', and untied' * source.untied}"
        if rows := engine.abstract_model.embedding_rows or engine.abstract_model.head_rows:
            ids = ", ".join(map(str, rows.ids[:12])) + ", …" * (len(rows.ids) > 12)
            why = ", since they are new or the model doesn't stop at them yet" * (rows.ids == source.untrained_tokens)
            yield f"           the rows of {amount(len(rows.ids), 'token')} ({ids}) are trained too{why}"
    elif engine.trained_parameters < engine.parameters and config.model.freeze:
        yield f"frozen     {', '.join(config.model.freeze)}: {amount(engine.trained_parameters, 'parameter')} trained"
    yield from describe_vision(engine)
    if source.stored_vocab < source.spec.vocab:
        yield f"tokens     the vocabulary grows from {source.stored_vocab:,} to {source.spec.vocab:,}"
    yield from describe_objective(config.objective, source.spec)
    if lora and lora.dropout and not engine.functions.has_dropout:
        yield "           dropout is off, by objective.disable_dropout"
    device = any_device(mesh)
    if device.platform != "cpu":
        devices = f"{mesh.size} × {device.device_kind}"
    else:
        devices = f"{mesh.size} emulated CPU devices" if mesh.size > 1 else "the CPU"
    sizes = " ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    fsdp = {False: "", True: " with fsdp", "cp": " with fsdp over cp"}[config.mesh.fsdp]
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    experts = f" {'and' if fsdp else 'with'} expert parallelism" * config.mesh.expert_parallel
    yield f"mesh       {sizes}{fsdp}{experts} on {devices}{processes}"
    yield from describe_kernels(engine)


def describe_vision(engine: Engine) -> Iterator[str]:
    if (vision := engine.abstract_model.vision) is None or (patches := engine.functions.patches) is None:
        return
    frozen = [weight.spec.frozen for weight in named_weights(vision).values()]
    trained = "adapted" if engine.config.model.lora else "partly frozen" if any(frozen) else "trained"
    state = "frozen" if all(frozen) else trained
    yield (
        f"vision     {amount(len(vision.spec.layers), 'layer')}, {state}, {patches.kernel.name} kernel, room for "
        f"{amount(engine.source.image_tokens, 'image token')} in a row, {patches.local_len:,} patches on a device"
    )


def describe_objective(config: ObjectiveConfig, model: ModelSpec) -> Iterator[str]:
    if config.type == "sft":
        return
    settings = config.resolved().model_dump(exclude_defaults=True, exclude={"type", "disable_dropout"})
    listed = "".join(f", {key} {' '.join(map(str, x)) if isinstance(x, list) else x}" for key, x in settings.items())
    yield f"objective  {config.type}{listed}"
    reason = sharing_unsupported_reason(model)
    how = f"is repeated for each completion, since {reason}" if reason else "is computed once for all its completions"
    yield f"           a prompt {how}"


def describe_kernels(engine: Engine) -> Iterator[str]:
    cp, execution, best = engine.cp, engine.execution, engine.cp.kernel.name
    style = (
        f"hybrid (Ulysses in groups of {cp.ulysses}, a ring of {cp.ring_ranks})" if cp.style == "hybrid" else cp.style
    )
    others = [
        f" ({kernel.name} for {f'windows of {problem.window:,}' if problem.window else 'some layers'})"
        for problem, kernel in kernels_by_problem(
            engine.spec, cp, engine.rows_per_device, engine.config.model.dtype
        ).items()
        if kernel.name != best
    ]
    share = amount(cp.local_len, "token")
    if any(map(is_sparse, engine.spec.attentions)):  # then all layers are
        yield f"attention  sparse, {execution.sparse.name} kernel, {share} of each row on a device"
        if (asked := engine.config.model.attention) != "auto":
            yield f"           model.attention={asked} changes nothing: model.layer_kernels chooses this kernel"
        if cp.style != "ring" and cp.layout.ranks > 1:
            yield f"           mesh.cp_style={cp.style} changes nothing: sparse attention gathers its shared keys"
    else:
        yield f"attention  {style}, {best} kernel{''.join(others)}, {share} of each row on a device"
    trials = engine.trials["attention"]
    if times := [f"{trial.kernel} {_milliseconds(trial.seconds)}" for trial in trials if trial.seconds is not None]:
        yield f"           one call forward and backward: {', '.join(times)}"
    yield from (
        f"           the {trial.kernel} kernel {trial.unsupported_reason}"
        for trial in trials
        if trial.unsupported_reason
    )
    for kind, kernel in (("experts", execution.experts), ("recurrence", execution.recurrence)):
        if engine.trials[kind]:
            yield f"{kind:<11}{kernel.name} kernel"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms" if math.isfinite(seconds) else "out of memory"


def describe_pass_through(names: Collection[str]) -> str:
    parts = sorted({".".join(name.split(".")[: 1 + name.startswith("model.")]) for name in names})
    return (
        f"copied     {amount(len(names), 'tensor')} of {' and '.join(parts)}, unchanged: "
        "only the language model is trained, on the next token"
    )


def describe_schedule(engine: Engine, schedule: Schedule, has_data: bool) -> str:
    microbatches = engine.config.train.gradient_accumulation_steps
    if engine.config.objective.samples:
        each = f"{amount(engine.batch_size, 'prompt')} × {engine.config.num_generations} samples"
        return f"steps      {schedule.steps:,} of {each}, {schedule.steps / schedule.steps_per_epoch:.3g} × the data"
    return (
        f"steps      {schedule.steps:,} of {amount(engine.batch_size, 'row')}"
        f"{f' in {microbatches} microbatches' if microbatches > 1 else ''}"
        + (f", {schedule.steps / schedule.steps_per_epoch:.3g} × the data" if has_data else "")
    )


def warnings(engine: Engine) -> Iterator[str]:
    seq_len, positions = engine.config.data.seq_len, engine.spec.max_positions
    beyond = f"data.seq_len={seq_len} is beyond the model's max_position_embeddings={positions}"
    remedy = f"For documents that long, set model.config.max_position_embeddings={seq_len}"
    defaults = engine.source.family.rope
    if seq_len > positions and defaults is None:
        yield f"{beyond}. {remedy}; it has no RoPE to scale."
    elif seq_len > positions and defaults and defaults.longrope_from:
        yield f"{beyond}. {remedy}. Only LongRoPE scales this family, with factors that are found for each model."
    elif seq_len > positions:
        rope = full_attention_settings(engine.source.language_fields)
        scaling = json.dumps(extended(rope, positions, seq_len)).replace('"', "")
        yield (
            f"{beyond}, with RoPE of the type {rope['rope_type']}. {remedy} and "
            f"scale RoPE, such as with model.config.rope_scaling='{scaling}'."
        )
    if any_device(engine.mesh).platform != "cpu" and (idle := jax.device_count() - engine.mesh.size) > 0:
        yield f"The mesh leaves {amount(idle, 'accelerator')} idle."

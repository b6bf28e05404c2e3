"""From a config to an engine, checking that its parts fit together. No data or weights are read."""

from dataclasses import replace

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxcp.config.conflicts import unknown_best_metric
from jaxcp.config.schema import Config, LoraConfig
from jaxcp.cp.context import CPContext
from jaxcp.cp.make import context_without_kernels
from jaxcp.cp.patches import patch_context
from jaxcp.data.batch import NO_TREES, TreeShape
from jaxcp.engine.engine import Engine
from jaxcp.engine.kernels import (
    Trials,
    attention_context,
    layer_kernels,
    try_kernels,
    vision_kernel,
)
from jaxcp.engine.optimizer import Optimizer
from jaxcp.engine.step import StepFunctions
from jaxcp.engine.styles import recommend, style_overheads
from jaxcp.errors import UserError
from jaxcp.hf.source import ModelSource
from jaxcp.hf.weights.freezing import frozen_tensors, with_stacks_split
from jaxcp.hf.weights.names import name_weights
from jaxcp.hf.weights.peft import attach_lora, differing_adapters, settle_lora
from jaxcp.models.adapters.lora import freeze
from jaxcp.models.decoder import Decoder
from jaxcp.models.decoder_layer import ExecutionConfig
from jaxcp.models.row import sharing_unsupported_reason
from jaxcp.models.spec import ModelSpec
from jaxcp.models.weights import named_weights, trainable
from jaxcp.objectives.function import FunctionObjective
from jaxcp.objectives.make import make_objective
from jaxcp.objectives.objective import Objective, is_reserved
from jaxcp.runtime.gpus import nearest_gpu
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import Placement, shard_count


def try_kernels_for(config: Config, source: ModelSource, mesh: Mesh) -> Trials:
    """On this process alone. Processes must agree on their trials before each calls `make_engine` with them."""
    cp, dtype = _context(config, source, mesh), _dtype(config, mesh)
    if config.model.lora and source.spec.routers:  # whether the experts have adapters
        config = config.changed(
            model={"lora": _abstract_model(config, *settle_lora(config.model.lora, source), mesh, dtype)[1]}
        )
    return try_kernels(source.spec, cp, config.model, _microbatch_rows(config, mesh), dtype)


def make_engine(config: Config, source: ModelSource, mesh: Mesh, trials: Trials | None = None) -> Engine:
    cp, dtype, device = _context(config, source, mesh), _dtype(config, mesh), any_device(mesh)
    batch_size, train = _global_batch_size(config, shard_count(mesh, "batch")), config.train
    lora, source = settle_lora(config.model.lora, source) if config.model.lora else (None, source)
    abstract_model, lora = _abstract_model(config, lora, source, mesh, dtype)
    sizes = {"global_batch_size": batch_size, "per_device_train_batch_size": None}
    resolved = config.changed(
        model={"dtype": dtype, "lora": lora}, mesh={"dp": shard_count(mesh, "batch"), "cp_style": cp.style}, train=sizes
    )
    trials = trials or try_kernels_for(config, source, mesh)
    cp = attention_context(cp, config.model, trials)
    execution = ExecutionConfig(
        jnp.dtype(dtype),
        checkpointing=train.gradient_checkpointing is True or train.offload_activations or train.recompute_attention,
        offload=train.offload_activations,
        recompute_attention=train.recompute_attention,
        **layer_kernels(device, config.model, trials),
    )
    has_dropout = bool(lora and lora.dropout) and not config.objective.resolved().disable_dropout
    optimizer = Optimizer(resolved.train, dtype)
    functions = StepFunctions(cp, execution, _objective(config, source.spec), optimizer, has_dropout)
    if (vision := source.spec.vision) and source.image_tokens:
        patches = patch_context(cp, source.image_tokens, vision.merged, vision_kernel(device, config.model, trials))
        functions = replace(functions, patches=patches, vision=vision)
    return Engine(resolved, source, abstract_model, functions, trials)


def usual_trees(config: Config, model: ModelSpec) -> TreeShape:
    """The room to compile for where the data is not known: for pairs, or for groups of up to 15 rollouts."""
    if config.objective.type == "sft" or sharing_unsupported_reason(model):
        return NO_TREES
    return TreeShape(ranges=1, forks=8) if config.objective.type == "dpo" else TreeShape(ranges=3, forks=16)


def room_for_rollouts(engine: Engine, longest_prompt: int) -> tuple[TreeShape, int]:
    """The trees and the microbatches that a step's samples can come to, so that it is compiled once."""
    config, shares = engine.config, sharing_unsupported_reason(engine.spec) is None
    seq_len, count, each = config.data.seq_len, config.num_generations, config.generation.max_new_tokens + 1
    in_a_row = max((seq_len - longest_prompt) // each if shares else seq_len // (longest_prompt + each), 1)
    microbatches = -(-engine.batch_size * -(-count // in_a_row) // engine.microbatch_size)
    labels = -(-min(count * each * engine.batch_size, count * seq_len) // seq_len)  # equal samples share their tokens
    forks = min(engine.batch_size * (count - 1), 64)
    return TreeShape(count.bit_length() - 1, forks, labels) if shares else NO_TREES, microbatches


def _abstract_model(
    config: Config, lora: LoraConfig | None, source: ModelSource, mesh: Mesh, dtype: str
) -> tuple[Decoder, LoraConfig | None]:
    """With its names, its frozen weights and its adapters, and LoRA's settings as they then are."""

    def build(spec: ModelSpec) -> Decoder:
        name_weights(model := Decoder(spec, _placement(config, spec, mesh)), source.family.names, source.vision_names)
        return model

    model = build(source.spec)
    frozen = frozen_tensors(config.model.freeze, model, source)
    if lora:
        if marks := differing_adapters(model, lora, source):
            model = build(with_stacks_split(model, marks))
        return model, attach_lora(model, lora, source, dtype, frozen)
    if frozen:
        model = build(with_stacks_split(model, dict.fromkeys(frozen)))
        freeze((weight for weight in named_weights(model).values() if weight.spec.names[0] in frozen), dtype)
        if not named_weights(trainable(model)):
            raise UserError(
                "model.freeze leaves nothing to train. A vision encoder trains only if the data has images."
            )
    return model, None


def _placement(config: Config, model: ModelSpec, mesh: Mesh) -> Placement:
    if config.mesh.expert_parallel and not model.routers:
        raise UserError("mesh.expert_parallel is true, but the model has no experts. Set it to false.")
    return Placement(mesh, config.mesh.fsdp, config.mesh.expert_parallel)


def _objective(config: Config, model: ModelSpec) -> Objective:
    objective = make_objective(
        config.objective, config.train.average_tokens_across_devices, config.generation.max_new_tokens
    )
    if not isinstance(objective, FunctionObjective):
        return objective
    if model.balance and model.routers:
        raise UserError(
            f"The experts' load-balancing loss is for sft, and objective.type is {config.objective.type}. "
            "Set model.config.output_router_logits=false."
        )
    names = objective.metric_names()
    if taken := [name for name in names if name != "loss" and is_reserved(name)]:
        raise UserError(f"The loss function has the metric {taken[0]}, a name that jaxcp logs itself. Rename it.")
    if mistake := next(
        unknown_best_metric(config.train, config.data, names + ["reward"] * config.objective.samples), None
    ):
        raise UserError(mistake)
    return objective


def _context(config: Config, source: ModelSource, mesh: Mesh) -> CPContext:
    heads, tp = source.spec.common_heads, shard_count(mesh, "heads")
    if heads and heads % tp:
        fits = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise UserError(f"mesh.tp is {tp}, which does not divide the model's {heads} query heads. These do: {fits}.")
    if (vision := source.spec.vision) and source.image_tokens and vision.attention.heads % tp:
        raise UserError(f"mesh.tp is {tp}, which does not divide the vision encoder's {vision.attention.heads} heads.")
    return context_without_kernels(mesh, config.data.seq_len, _style(config, source, mesh), config.mesh.ulysses, heads)


def _style(config: Config, source: ModelSource, mesh: Mesh) -> str:
    if config.mesh.cp_style != "auto":
        return config.mesh.cp_style
    typed = config.changed(model={"dtype": _dtype(config, mesh)})
    return recommend(style_overheads(typed, source.spec, mesh, nearest_gpu(any_device(mesh)))) or "ring"


def _dtype(config: Config, mesh: Mesh) -> str:
    if config.model.dtype != "auto":
        return config.model.dtype
    return "float32" if any_device(mesh).platform == "cpu" else "bfloat16"


def _microbatch_rows(config: Config, mesh: Mesh) -> int:
    """In each `dp` group."""
    dp = shard_count(mesh, "batch")
    return (
        1
        if config.objective.samples
        else _global_batch_size(config, dp) // (dp * config.train.gradient_accumulation_steps)
    )


def _global_batch_size(config: Config, dp: int) -> int:
    train = config.train
    groups = dp * train.gradient_accumulation_steps
    size = train.global_batch_size or (train.per_device_train_batch_size or 0) * groups
    if config.objective.samples and train.global_batch_size is None:  # as in TRL, that size counts completions
        if size % config.num_generations:
            raise UserError(
                f"train.per_device_train_batch_size gives a step {size} completions, which generation.num_generations="
                f"{config.num_generations} does not divide. Change one, or give the prompts as train.global_batch_size."
            )
        size //= config.num_generations
    if size % groups and not config.objective.samples:  # there it counts prompts
        default = " (the accelerators left over)" if config.mesh.dp is None and dp > 1 else ""
        raise UserError(
            f"train.global_batch_size is {size}, which mesh.dp={dp}{default} × train.gradient_accumulation_steps="
            f"{train.gradient_accumulation_steps} does not divide. Make it a multiple of {groups}, such as "
            f"{size + -size % groups}, or change those."
        )
    if size * config.data.seq_len >= 2**31:  # a step counts its tokens in 32 bits
        raise UserError(
            f"A step of {size} rows × data.seq_len={config.data.seq_len} has 2³¹ tokens or more. "
            "Lower train.global_batch_size."
        )
    return size

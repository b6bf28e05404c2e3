"""The kernels that a model needs on a mesh: trying them on this process's device, and choosing by the trials."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxcp.config.schema import ModelConfig
from jaxcp.cp.context import CPContext
from jaxcp.cp.make import device_problem, with_kernels
from jaxcp.cp.style import kernel_for
from jaxcp.errors import UserError
from jaxcp.kernels.attention.interface import Kernel, Problem
from jaxcp.kernels.attention.reference import TOLERANCE
from jaxcp.kernels.attention.select import choose_attention, try_attention
from jaxcp.kernels.experts.interface import ExpertKernel
from jaxcp.kernels.experts.reference import expert_errors
from jaxcp.kernels.experts.xla import XlaExperts
from jaxcp.kernels.recurrence.interface import RecurrenceKernel
from jaxcp.kernels.recurrence.reference import recurrence_errors
from jaxcp.kernels.recurrence.xla import XlaRecurrence
from jaxcp.kernels.sparse.interface import SparseKernel
from jaxcp.kernels.sparse.reference import sparse_errors
from jaxcp.kernels.sparse.xla import XlaSparse
from jaxcp.kernels.trial import (
    Trial,
    agree,
    check,
    could_not_run,
    device_obstacle,
    is_described,
    is_lean,
    warn_of_losses,
    worst_of_variants,
)
from jaxcp.models.spec import (
    AnyAttention,
    AttentionSpec,
    DeltaNetSpec,
    DenseAttention,
    ExpertsSpec,
    LatentAttentionSpec,
    ModelSpec,
    RecurrentSpec,
    TowerSpec,
    is_sparse,
)
from jaxcp.runtime.cache import cache_folder
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import shard_count

Trials = dict[str, list[Trial]]  # for each of "attention", "experts", "recurrence", "sparse" and "tower"


def try_kernels(spec: ModelSpec, cp: CPContext, config: ModelConfig, rows: int, dtype: str) -> Trials:
    """Each kind of attention is checked and timed at its widest window, which has the most work."""
    device, problems = any_device(cp.mesh), _attention_problems(spec, cp, rows, dtype)
    fused = config.layer_kernels == "pallas" or (config.layer_kernels == "auto" and device.platform != "cpu")
    parts = dict.fromkeys(part for layer in spec.layers for part in (layer.mixer, layer.feed_forward) if fused)
    experts = [_try_experts(part, spec.width, cp, dtype) for part in parts if isinstance(part, ExpertsSpec)]
    recurrences = [_try_recurrence(part, device, dtype) for part in parts if isinstance(part, RecurrentSpec)]
    widest = {replace(problem, window=None): problem for problem in reversed(problems)}.values()
    attention = [try_attention(config.attention, device, problem, cache_folder() / "kernels") for problem in widest]
    shapes = dict.fromkeys(
        _sparse_sizes(each, spec, config, cp) for each in spec.attentions if fused and is_sparse(each)
    )
    sparse = [_try_sparse(sizes, device, dtype) for sizes in shapes]
    layers = {"experts": experts, "recurrence": recurrences, "sparse": sparse}
    layers["tower"] = _try_tower(spec.tower, config, cp, dtype) if spec.tower else []
    return {"attention": agree(attention)} | {kind: agree([trials]) for kind, trials in layers.items()}


def agree_on(by_process: Sequence[Trials]) -> Trials:
    return {kind: agree([trials[kind] for trials in by_process]) for kind in by_process[0]}


def attention_context(spec: ModelSpec, cp: CPContext, config: ModelConfig, trials: Trials) -> CPContext:
    name = config.attention if spec.dense_attention_layers else "xla"
    return with_kernels(cp, choose_attention(name, any_device(cp.mesh), trials["attention"]))


def tower_kernel(device: jax.Device, config: ModelConfig, trials: Trials) -> Kernel:
    """cuDNN's calls are causal, so the fused kernel stands in for it."""
    name = "pallas" if config.attention == "cudnn" else config.attention
    return choose_attention(name, device, trials["tower"])[0]


def kernels_by_problem(spec: ModelSpec, cp: CPContext, rows: int, dtype: str) -> dict[Problem, Kernel]:
    return {each: kernel_for(cp.kernels, each) for each in _attention_problems(spec, cp, rows, dtype)}


def expert_kernel(device: jax.Device, config: ModelConfig, trials: Trials) -> ExpertKernel:
    return _fused_experts(device) if _passed("experts", config, trials) else XlaExperts(device.platform)


def recurrence_kernel(device: jax.Device, config: ModelConfig, trials: Trials) -> RecurrenceKernel:
    return _fused_recurrence(device) if _passed("recurrence", config, trials) else XlaRecurrence(device.platform)


def sparse_kernel(device: jax.Device, config: ModelConfig, trials: Trials) -> SparseKernel:
    if _passed("sparse", config, trials):
        return _fused_sparse(device)
    return XlaSparse() if device.platform == "cpu" else XlaSparse(tile=1024, tiles_in_block=8, gathered=2**27)


def attention_problem(cp: CPContext, rows: int, spec: DenseAttention, dtype: str, window: int | None) -> Problem:
    """Latents are shared among the ranks as one key/value head is, and reach the kernel expanded."""
    if isinstance(spec, AttentionSpec):
        return device_problem(cp, rows, spec.heads, spec.kv_heads, spec.head_dim, dtype, window)
    problem = device_problem(cp, rows, spec.heads, 1, spec.head_dim, dtype, window)
    return replace(problem, kv_heads=problem.heads, value_dim=spec.value_dim)


def _attention_problems(spec: ModelSpec, cp: CPContext, rows: int, dtype: str) -> list[Problem]:
    """One for each kind of attention and each of its windows, the widest window first."""
    layers = dict.fromkeys(spec.dense_attention_layers)
    problems = (attention_problem(cp, rows, each, dtype, window) for each, window in layers)
    return sorted(problems, key=lambda problem: -(problem.window or cp.seq_len))


def _try_tower(spec: TowerSpec, config: ModelConfig, cp: CPContext, dtype: str) -> list[Trial]:
    device = any_device(cp.mesh)
    if config.attention == "xla" or (config.attention == "auto" and device.platform == "cpu"):
        return []
    return try_attention(
        "pallas", device, attention_problem(cp, 1, spec.attention, dtype, None), cache_folder() / "kernels"
    )


def _try_experts(spec: ExpertsSpec, width: int, cp: CPContext, dtype: str) -> Trial:
    expert, width = spec.expert, spec.latent or width
    inner = -(-expert.width // shard_count(cp.mesh, "mlp"))
    errors = partial(
        expert_errors, activation=expert.activation, width=width, inner=inner, bias=expert.bias, dtype=dtype
    )
    return _try_fused(_fused_experts, any_device(cp.mesh), errors, dtype, lambda _: None)


def _try_recurrence(spec: RecurrentSpec, device: jax.Device, dtype: str) -> Trial:
    sizes: dict[str, Any] = {
        "key_dim": spec.key_dim,
        "value_dim": spec.value_dim,
        "in_group": spec.heads // spec.groups,
    }
    errors = partial(recurrence_errors, delta_rule=isinstance(spec, DeltaNetSpec), dtype=dtype, **sizes)
    return _try_fused(_fused_recurrence, device, errors, dtype, lambda it: it.obstacle(spec.key_dim, spec.value_dim))


def _sparse_sizes(spec: AnyAttention, model: ModelSpec, config: ModelConfig, cp: CPContext) -> tuple[int, ...]:
    """A device's heads, and the widths of keys, values and the indexer's heads. An adapter may widen the latents."""
    indexers = (each.indexer for each in model.attentions if not isinstance(each, AttentionSpec))
    index_dim = max((indexer.head_dim for indexer in indexers if indexer), default=16)
    key_dim = value_dim = spec.head_dim
    if isinstance(spec, LatentAttentionSpec):
        value_dim = spec.latent_rank + (config.lora.r if config.lora else 0)
        key_dim = value_dim + spec.rotated_dim
    return spec.heads // shard_count(cp.mesh, "heads"), key_dim, value_dim, index_dim


def _try_sparse(sizes: tuple[int, ...], device: jax.Device, dtype: str) -> Trial:
    heads, key_dim, value_dim, index_dim = sizes
    errors = partial(sparse_errors, heads=heads, key_dim=key_dim, value_dim=value_dim, index_dim=index_dim, dtype=dtype)
    return _try_fused(_fused_sparse, device, errors, dtype, lambda it: it.obstacle(key_dim, index_dim, dtype))


def _try_fused(
    build: Callable[[jax.Device], Any],
    device: jax.Device,
    errors: Callable[[Any], dict[str, float]],
    dtype: str,
    obstacle: Callable[[Any], str | None],
) -> Trial:
    """There is nothing to time: the other kernel waits for the host, or takes a hundred times the launches."""
    try:
        why = device_obstacle(device, 8) or obstacle(build(device))
    except ImportError as error:  # a later JAX may have dropped the Triton back end
        return could_not_run("pallas", error)
    if why or is_described(device):
        return Trial("pallas", why)
    return check("pallas", partial(worst_of_variants, errors, build(device)), TOLERANCE[dtype])


def _passed(kind: str, config: ModelConfig, trials: Trials) -> bool:
    if not trials[kind]:
        return False
    (trial,) = trials[kind]
    if trial.obstacle and config.layer_kernels == "pallas":
        raise UserError(f"model.layer_kernels is 'pallas', but the {kind} kernel {trial.obstacle}. Set it to 'auto'.")
    warn_of_losses(kind, trials[kind], "xla")
    return trial.obstacle is None


def _fused_experts(device: jax.Device) -> ExpertKernel:
    from jaxcp.kernels.experts.pallas import PallasExperts  # slow to import, and of no use on a CPU

    return PallasExperts(lean=is_lean(device))


def _fused_recurrence(device: jax.Device) -> RecurrenceKernel:
    from jaxcp.kernels.recurrence.pallas import PallasRecurrence

    return PallasRecurrence(lean=is_lean(device))


def _fused_sparse(device: jax.Device) -> SparseKernel:
    from jaxcp.kernels.sparse.pallas import PallasSparse

    return PallasSparse.on(device)

"""The kernels that a model needs on a mesh: trying them on this process's device, and choosing by the trials."""

from collections.abc import Sequence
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
from jaxcp.kernels.attention.select import choose_attention, try_attention
from jaxcp.kernels.experts.interface import ExpertKernel
from jaxcp.kernels.experts.reference import expert_errors
from jaxcp.kernels.experts.workload import expert_workload
from jaxcp.kernels.experts.xla import XlaExperts
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.gpu.select import Candidate, launcher_for, try_triton
from jaxcp.kernels.recurrence.interface import RecurrenceKernel
from jaxcp.kernels.recurrence.reference import recurrence_errors
from jaxcp.kernels.recurrence.workload import recurrence_workload
from jaxcp.kernels.recurrence.xla import XlaRecurrence
from jaxcp.kernels.sparse.interface import SparseKernel
from jaxcp.kernels.sparse.reference import sparse_errors
from jaxcp.kernels.sparse.workload import SparseSizes, sparse_workload
from jaxcp.kernels.sparse.xla import XlaSparse
from jaxcp.kernels.trial import Trial, agree, warn_of_losses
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
    cache = cache_folder() / "kernels"
    fused = config.layer_kernels == "triton" or (config.layer_kernels == "auto" and device.platform != "cpu")
    parts = dict.fromkeys(part for layer in spec.layers for part in (layer.mixer, layer.feed_forward) if fused)
    widest = {replace(problem, window=None): problem for problem in reversed(problems)}.values()
    attention = [try_attention(config.attention, device, problem, cache) for problem in widest]
    sparse = dict.fromkeys(
        _sparse_sizes(each, spec, config, cp) for each in spec.attentions if fused and is_sparse(each)
    )
    candidates = {
        "experts": [_experts(part, spec.width, cp, rows, dtype) for part in parts if isinstance(part, ExpertsSpec)],
        "recurrence": [_recurrence(part, cp, rows, dtype) for part in parts if isinstance(part, RecurrentSpec)],
        "sparse": [_sparse(sizes, cp, dtype) for sizes in sparse],
    }
    layers = {kind: [try_triton(each, device, cache) for each in some] for kind, some in candidates.items()}
    layers["tower"] = _try_tower(spec.tower, config, cp, dtype) if spec.tower else []
    return {"attention": agree(attention)} | {kind: agree([trials]) for kind, trials in layers.items()}


def agree_on(by_process: Sequence[Trials]) -> Trials:
    return {kind: agree([trials[kind] for trials in by_process]) for kind in by_process[0]}


def attention_context(spec: ModelSpec, cp: CPContext, config: ModelConfig, trials: Trials) -> CPContext:
    name = config.attention if spec.dense_attention_layers else "xla"
    return with_kernels(cp, choose_attention(name, any_device(cp.mesh), trials["attention"]))


def tower_kernel(device: jax.Device, config: ModelConfig, trials: Trials) -> Kernel:
    """cuDNN's calls are causal, so the fused kernel stands in for it."""
    name = "triton" if config.attention == "cudnn" else config.attention
    return choose_attention(name, device, trials["tower"])[0]


def kernels_by_problem(spec: ModelSpec, cp: CPContext, rows: int, dtype: str) -> dict[Problem, Kernel]:
    return {each: kernel_for(cp.kernels, each) for each in _attention_problems(spec, cp, rows, dtype)}


def expert_kernel(device: jax.Device, config: ModelConfig, trials: Trials) -> ExpertKernel:
    launcher = _launcher("experts", device, config, trials)
    return _triton_experts(launcher) if launcher else XlaExperts(device.platform)


def recurrence_kernel(device: jax.Device, config: ModelConfig, trials: Trials) -> RecurrenceKernel:
    launcher = _launcher("recurrence", device, config, trials)
    return _triton_recurrence(launcher) if launcher else XlaRecurrence(device.platform)


def sparse_kernel(device: jax.Device, config: ModelConfig, trials: Trials) -> SparseKernel:
    if launcher := _launcher("sparse", device, config, trials):
        return _triton_sparse(launcher)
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
        "triton", device, attention_problem(cp, 1, spec.attention, dtype, None), cache_folder() / "kernels"
    )


def _experts(spec: ExpertsSpec, width: int, cp: CPContext, rows: int, dtype: str) -> Candidate:
    expert, router = spec.expert, spec.router
    inner = -(-expert.width // shard_count(cp.mesh, "mlp"))
    sizes: dict[str, Any] = {"width": spec.latent or width, "inner": inner, "bias": expert.bias, "dtype": dtype}
    workload = expert_workload(expert.activation, rows * cp.local_len, router.experts, router.top_k, **sizes)
    errors = partial(expert_errors, activation=expert.activation, **sizes)
    return Candidate(_triton_experts, lambda _: None, workload, errors, dtype)


def _recurrence(spec: RecurrentSpec, cp: CPContext, rows: int, dtype: str) -> Candidate:
    sizes: dict[str, Any] = {
        "key_dim": spec.key_dim,
        "value_dim": spec.value_dim,
        "in_group": spec.heads // spec.groups,
    }
    sizes |= {"delta_rule": isinstance(spec, DeltaNetSpec), "dtype": dtype}
    groups = -(-spec.groups // shard_count(cp.mesh, "heads"))
    workload = recurrence_workload(rows, cp.local_len, groups, ranks=cp.layout.ranks, **sizes)
    errors = partial(recurrence_errors, **sizes)
    return Candidate(
        _triton_recurrence, lambda it: it.unsupported_reason(spec.key_dim, spec.value_dim), workload, errors, dtype
    )


def _sparse_sizes(spec: AnyAttention, model: ModelSpec, config: ModelConfig, cp: CPContext) -> SparseSizes:
    """An adapter may widen the latents."""
    indexed = (each for each in model.attentions if not isinstance(each, AttentionSpec))
    index = next(((it.heads, it.head_dim, each.top_k or 1) for each in indexed if (it := each.indexer)), (1, 16, 16))
    key_dim = value_dim = spec.head_dim
    if isinstance(spec, LatentAttentionSpec):
        value_dim = spec.latent_rank + (config.lora.r if config.lora else 0)
        key_dim = value_dim + spec.rotated_dim
    return SparseSizes(spec.heads // shard_count(cp.mesh, "heads"), key_dim, value_dim, *index)


def _sparse(sizes: SparseSizes, cp: CPContext, dtype: str) -> Candidate:
    heads, key_dim, value_dim, _, index_dim, _ = sizes
    errors = partial(sparse_errors, heads=heads, key_dim=key_dim, value_dim=value_dim, index_dim=index_dim, dtype=dtype)
    workload = sparse_workload(cp.local_len, cp.seq_len, sizes, dtype)
    return Candidate(
        _triton_sparse, lambda it: it.unsupported_reason(key_dim, index_dim, dtype), workload, errors, dtype
    )


def _launcher(kind: str, device: jax.Device, config: ModelConfig, trials: Trials) -> Launcher | None:
    """None if the layer takes plain XLA. The two are not timed: that one waits for the host, or launches far more."""
    if not trials[kind]:
        return None
    (trial,) = trials[kind]
    if trial.unsupported_reason and config.layer_kernels == "triton":
        raise UserError(
            f"model.layer_kernels is 'triton', but the {kind} kernel {trial.unsupported_reason}. Set it to 'auto'."
        )
    warn_of_losses(kind, trials[kind], "xla")
    return None if trial.unsupported_reason else launcher_for(device, trial)


def _triton_experts(launcher: Launcher) -> ExpertKernel:
    from jaxcp.kernels.experts.triton import TritonExperts

    return TritonExperts(launcher)


def _triton_recurrence(launcher: Launcher) -> RecurrenceKernel:
    from jaxcp.kernels.recurrence.triton import TritonRecurrence

    return TritonRecurrence(launcher)


def _triton_sparse(launcher: Launcher) -> SparseKernel:
    from jaxcp.kernels.sparse.triton import TritonSparse

    return TritonSparse(launcher)

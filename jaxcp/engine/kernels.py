"""The kernels that a model needs on a mesh: trying them on this process's device, and choosing by the trials."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxcp.config.schema import ModelConfig
from jaxcp.cp.context import CPContext
from jaxcp.cp.make import device_problem, with_kernels
from jaxcp.cp.style import kernel_for
from jaxcp.kernels.attention.interface import Kernel, Problem
from jaxcp.kernels.attention.workload import attention_workload
from jaxcp.kernels.experts.workload import expert_workload
from jaxcp.kernels.recurrence.workload import recurrence_workload
from jaxcp.kernels.select import choose_kernels, is_fused, try_attention, try_triton
from jaxcp.kernels.sparse.workload import SparseSizes, sparse_workload
from jaxcp.kernels.trial import Trial, agree
from jaxcp.kernels.workload import Workload
from jaxcp.models.spec import (
    AnyAttention,
    AttentionSpec,
    DeltaNetSpec,
    DenseAttention,
    ExpertsSpec,
    LatentAttentionSpec,
    ModelSpec,
    RecurrentSpec,
    is_sparse,
)
from jaxcp.runtime.cache import cache_folder
from jaxcp.runtime.mesh import any_device
from jaxcp.runtime.sharding import shard_count

Trials = dict[str, list[Trial]]  # for each of "attention", "experts", "recurrence", "sparse" and "vision"


def try_kernels(spec: ModelSpec, cp: CPContext, config: ModelConfig, rows: int, dtype: str) -> Trials:
    """Each kind of attention is checked and timed at its widest window, which has the most work."""
    device, problems = any_device(cp.mesh), _attention_problems(spec, cp, rows, dtype)
    cache = cache_folder() / "kernels"
    widest = {replace(problem, window=None): problem for problem in reversed(problems)}.values()
    attention = [try_attention(config.attention, device, problem, cache) for problem in widest]
    workloads: dict[str, list[Workload]] = {"experts": [], "recurrence": [], "sparse": [], "vision": []}
    if is_fused(config.layer_kernels, device):
        for part in dict.fromkeys(part for layer in spec.layers for part in (layer.mixer, layer.feed_forward)):
            if isinstance(part, ExpertsSpec):
                workloads["experts"].append(_experts(part, spec.width, cp, rows, dtype))
                if config.lora and config.lora.target_parameters:
                    workloads["experts"].append(_experts(part, spec.width, cp, rows, dtype, config.lora.r))
            elif isinstance(part, RecurrentSpec):
                workloads["recurrence"].append(_recurrence(part, cp, rows, dtype))
        sparse = dict.fromkeys(_sparse_sizes(each, spec, config, cp) for each in spec.attentions if is_sparse(each))
        workloads["sparse"] = [sparse_workload(cp.local_len, cp.seq_len, sizes, dtype) for sizes in sparse]
    if spec.vision and is_fused(config.attention, device):
        workloads["vision"] = [attention_workload(attention_problem(cp, 1, spec.vision.attention, dtype, None))]
    others = {kind: agree([[try_triton(each, device, cache)] for each in some]) for kind, some in workloads.items()}
    return {"attention": agree(attention)} | others


def agree_on(by_process: Sequence[Trials]) -> Trials:
    return {kind: agree([trials[kind] for trials in by_process]) for kind in by_process[0]}


def attention_context(cp: CPContext, config: ModelConfig, trials: Trials) -> CPContext:
    return with_kernels(cp, choose_kernels("attention", config.attention, any_device(cp.mesh), trials["attention"]))


def vision_kernel(device: jax.Device, config: ModelConfig, trials: Trials) -> Kernel:
    """cuDNN's calls are causal, so the Triton kernel stands in for it."""
    name = "triton" if config.attention == "cudnn" else config.attention
    return choose_kernels("attention", name, device, trials["vision"])[0]


def kernels_by_problem(spec: ModelSpec, cp: CPContext, rows: int, dtype: str) -> dict[Problem, Kernel]:
    return {each: kernel_for(cp.kernels, each) for each in _attention_problems(spec, cp, rows, dtype)}


def layer_kernels(device: jax.Device, config: ModelConfig, trials: Trials) -> dict[str, Any]:
    """By their names in `ExecutionConfig`."""
    kinds = "experts", "recurrence", "sparse"
    return {kind: choose_kernels(kind, config.layer_kernels, device, trials[kind])[0] for kind in kinds}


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


def _experts(spec: ExpertsSpec, width: int, cp: CPContext, rows: int, dtype: str, rank: int = 0) -> Workload:
    expert, routing = spec.expert, (rows * cp.local_len, spec.router.experts, spec.router.top_k)
    width, inner = spec.latent or width, -(-expert.width // shard_count(cp.mesh, "mlp"))
    return expert_workload(
        expert.activation, *routing, width=width, inner=inner, bias=expert.bias, dtype=dtype, rank=rank
    )


def _recurrence(spec: RecurrentSpec, cp: CPContext, rows: int, dtype: str) -> Workload:
    return recurrence_workload(
        rows,
        cp.local_len,
        groups=-(-spec.groups // shard_count(cp.mesh, "heads")),
        key_dim=spec.key_dim,
        value_dim=spec.value_dim,
        in_group=spec.heads // spec.groups,
        delta_rule=isinstance(spec, DeltaNetSpec),
        dtype=dtype,
        ranks=cp.layout.ranks,
    )


def _sparse_sizes(spec: AnyAttention, model: ModelSpec, config: ModelConfig, cp: CPContext) -> SparseSizes:
    """An adapter may widen the latents."""
    indexers = ((it.heads, it.head_dim, each.top_k or 1) for each in model.attentions if (it := each.indexer))
    index, heads = next(indexers, (1, 16, 16)), spec.heads
    key_dim = value_dim = spec.head_dim
    if isinstance(spec, AttentionSpec):
        heads, key_dim = heads // spec.kv_heads, 2 * key_dim
    if isinstance(spec, LatentAttentionSpec):
        value_dim = spec.latent_rank + (config.lora.r if config.lora else 0)
        key_dim = value_dim + spec.rotated_dim
    return SparseSizes(-(-heads // shard_count(cp.mesh, "heads")), key_dim, value_dim, *index)

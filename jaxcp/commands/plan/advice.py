"""Finding settings under which a step fits. Each is compiled before it is offered, and none changes the batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from jaxcp.commands.plan.estimate import Plan, Target, estimate
from jaxcp.config.load import load_config
from jaxcp.config.schema import Config
from jaxcp.engine.engine import Engine
from jaxcp.runtime.mesh import any_device

_MOST_GPUS = 512
_ACCUMULATION = "train.gradient_accumulation_steps"
_RECOMPUTE = "train.recompute_attention"
_NOT_FOR_THE_HOST = {"mesh.fsdp", "mesh.expert_parallel", "mesh.cp_style", "mesh.ulysses", "model.attention"}


def suggest(
    plan: Plan, asked: Config, engine: Engine, target: Target, trying: Callable[[list[str]], None]
) -> list[str] | None:
    """Arguments to add to the command; None if nothing helps. Remedies pile up, the cheapest in time first."""
    changes: dict[str, object] = {}
    state = sum(size for kind, size in plan.bytes_by_kind.items() if kind != "activations") * _shards(engine)
    for remedy, count in _remedies(engine, target):
        devices_suffice = max(plan.bytes_per_device, sum((plan.sampling or {}).values())) <= plan.device_capacity
        if devices_suffice and remedy.keys() <= _NOT_FOR_THE_HOST:
            continue
        if not devices_suffice and plan.host_bytes and _RECOMPUTE in remedy:  # it would save only the host's memory
            continue
        changes |= remedy
        multiplies_batch = _ACCUMULATION in changes or "mesh.dp" in changes
        if multiplies_batch and asked.train.global_batch_size is None:
            changes |= {"train.global_batch_size": engine.batch_size, "train.per_device_train_batch_size": "null"}
        overrides = [f"{key}={str(value).lower()}" for key, value in changes.items()]
        if state > plan.device_capacity * count:  # the weights' own state would not fit, however it is sharded
            continue
        arguments = overrides + ([f"--gpus={count}"] if count != engine.mesh.size else [])
        trying(arguments)
        plan = estimate(load_config(asked.model_dump(), overrides), engine.source, replace(target, count=count))[0]
        if plan.fits:
            return arguments
    return None


def _shards(engine: Engine) -> int:
    if engine.config.mesh.expert_parallel:  # most of the weights are the experts'
        return engine.mesh.size
    return engine.mesh.shape["tp"] * _fsdp_shards(engine)


def _fsdp_shards(engine: Engine) -> int:
    dp, cp, _ = engine.mesh.shape.values()
    return {False: 1, "cp": cp, True: dp * cp}[engine.config.mesh.fsdp]


def _remedies(engine: Engine, target: Target) -> Iterator[tuple[dict[str, object], int]]:
    """(settings, how many devices they take)"""
    config, (dp, cp, tp), rows = engine.config, engine.mesh.shape.values(), engine.batch_size
    count = dp * cp * tp
    if dp * config.train.gradient_accumulation_steps < rows:
        yield {_ACCUMULATION: rows // dp}, count
    if dp * cp > _fsdp_shards(engine):
        yield {"mesh.fsdp": True}, count
    experts = {"mesh.expert_parallel": True} if engine.spec.routers and not config.mesh.expert_parallel else {}
    if experts and dp * cp > 1:
        yield {**experts}, count
    if not engine.execution.checkpointing and config.train.gradient_checkpointing is False:
        yield {"train.gradient_checkpointing": True}, count
    if config.mesh.cp_style != "ring" and engine.spec.dense_attention_layers:
        yield {"mesh.cp_style": "ring"} | ({"mesh.ulysses": "null"} if config.mesh.ulysses else {}), count
    if dp > 1:
        yield {"mesh.dp": 1, "mesh.cp": dp * cp, _ACCUMULATION: rows}, count
    if any_device(engine.mesh).platform != "cpu" and not engine.execution.offload:
        yield {"train.offload_activations": True}, count
    if not engine.execution.recompute_attention:
        yield {_RECOMPUTE: True}, count
    if engine.cp.kernel.name == "cudnn":  # its workspace grows with the row
        yield {"model.attention": "triton"}, count
    while target.gpu is not None and 2 * count <= _MOST_GPUS:
        count *= 2
        yield {"mesh.dp": 1, "mesh.cp": count // tp, "mesh.fsdp": True} | experts, count

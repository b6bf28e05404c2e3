"""One config's needs on some devices, from compiling its real step with shapes in place of arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxcp.commands.plan.sampling import sampling_needs
from jaxcp.commands.plan.vision import vision_needs, vision_work
from jaxcp.config.schema import Config, MeshConfig
from jaxcp.engine.build import make_engine, usual_trees
from jaxcp.engine.engine import Engine
from jaxcp.engine.flops import Work, attention_work, total_flops
from jaxcp.engine.memory import host_need
from jaxcp.engine.styles import recommend, style_overheads
from jaxcp.engine.traffic import overlapped_share, traffic, transfers
from jaxcp.errors import UserError
from jaxcp.hf.source import ModelSource
from jaxcp.objectives.make import negative_logprobs
from jaxcp.objectives.softmax import most_chunks
from jaxcp.runtime.flags import prepare_environment
from jaxcp.runtime.gpus import MEMORY_FRACTION, PER_HOST, Gpu, described_devices, nearest_gpu
from jaxcp.runtime.memory import Need, device_capacity
from jaxcp.runtime.mesh import any_device, arrange, make_mesh


@dataclass(frozen=True)
class Target:
    """The devices to plan for: this machine's, or `count` of a named GPU."""

    gpu: Gpu | None
    count: int | None  # None: as many as the mesh names
    host_memory: int | None  # of each host; None where it isn't known

    def mesh(self, config: MeshConfig) -> Mesh:
        if self.gpu is None:
            return make_mesh(dp=config.dp, cp=config.cp, tp=config.tp)
        needed = (config.dp or 1) * config.cp * config.tp
        count = self.count or needed
        prepare_environment(config.dp, config.cp * config.tp)  # JAX starts here, and may train next
        if needed > count:
            raise UserError(f"mesh.dp × mesh.cp × mesh.tp is {needed}, and --gpus is {count}. Change one of them.")
        return arrange(described_devices(self.gpu, count), config.dp or count // needed, config.cp, config.tp)

    def capacity(self, mesh: Mesh) -> int:
        capacity = device_capacity(mesh) if self.gpu is None else int(self.gpu.memory * MEMORY_FRACTION)
        if capacity is None:
            raise UserError("JAX's allocator doesn't say how large these devices are. Name them with --gpu.")
        return capacity


@dataclass(frozen=True)
class Plan:
    """What `plan` returns, and what `plan --json` prints. Sizes are in bytes."""

    device: str
    mesh: dict[str, int]
    kernel: str
    bytes_per_device: int
    bytes_by_kind: dict[str, int]
    device_capacity: int
    host_bytes: int  # on each host, for offloaded activations
    host_capacity: int | None
    flops_per_step: float  # with every row one document, labelled throughout
    traffic_bytes: dict[str, int]  # for each device and step
    fits: bool
    suggestion: list[str] | None = None  # where it doesn't fit: arguments with which it does
    # On known GPUs with `cp` above 1: the seconds that each style adds to a step, with long and with short documents.
    style_overheads: dict[str, tuple[float, float]] = field(default_factory=dict)
    recommended_style: str | None = None
    tower: dict[str, float] | None = None  # with images: the vision encoder's own share
    sampling: dict[str, int] | None = None  # with reward functions, or any key of `generation`: bytes by kind
    recomputed_layers: int = 0
    overlapped_traffic: float | None = None  # on GPUs: the share of the traffic with matrix work scheduled beside it


def estimate(config: Config, source: ModelSource, target: Target, views: Sequence[int] = ()) -> tuple[Plan, Engine]:
    """`views` are the tokens of each image, or tile of one, in a row."""
    mesh = target.mesh(config.mesh)
    if config.objective.type == "custom":
        stand_in = config.objective.with_function(negative_logprobs)
        config = config.model_copy(update={"objective": stand_in}).changed(train={"metric_for_best_model": None})
    capacity = target.capacity(mesh)
    engine = make_engine(config, source, mesh)
    microbatches = -(-engine.batch_size // engine.microbatch_size)  # a prompt and its samples are taken to fill a row
    engine.make_room(usual_trees(config, source.spec), microbatches * config.objective.samples)
    samples = config.objective.samples or config.generation.model_dump(exclude_defaults=True)
    sampling = sampling_needs(engine) if samples else None
    program = engine.compile_step(capacity, tune=False)
    need = Need.of(program)
    on_host = mesh.size if target.gpu is None else min(mesh.size, PER_HOST)
    host = host_need(need, engine, on_host, target.host_memory) if target.host_memory else None
    sizes = engine.bytes_per_device
    sizes["gradients"] = min(sizes["gradients"], need.device - sizes["weights"] - sizes["optimizer"])
    overheads = style_overheads(engine.config, engine.spec, mesh, nearest_gpu(any_device(mesh)))
    chunks = most_chunks(mesh, engine.rows_per_device * engine.cp.local_len)
    moved = transfers(program.as_text() or "", chunks, microbatches)
    plan = Plan(
        device=any_device(mesh).device_kind,
        mesh=dict(mesh.shape),
        kernel=engine.cp.kernel.name,
        bytes_per_device=need.device,
        bytes_by_kind=sizes | {"activations": need.device - sum(sizes.values())},
        device_capacity=capacity,
        host_bytes=need.host * on_host,
        host_capacity=target.host_memory,
        flops_per_step=total_flops(engine.flop_rates, _full_step(engine, views)),
        traffic_bytes=traffic(moved),
        fits=max(need.device, sum((sampling or {}).values())) <= capacity and not (host and host.shortfall()),
        style_overheads=overheads,
        recommended_style=recommend(overheads),
        tower=vision_needs(engine, views),
        sampling=sampling,
        recomputed_layers=engine.recomputed_layers,
        overlapped_traffic=None if any_device(mesh).platform == "cpu" else overlapped_share(moved),
    )
    return plan, engine


def _full_step(engine: Engine, views: Sequence[int]) -> Work:
    rows, seq_len = engine.batch_size, engine.config.data.seq_len
    attention = float(attention_work(jnp.arange(seq_len), engine.spec))
    vision = vision_work(engine, views)
    labels = seq_len - 1 - vision.image_tokens
    return Work(rows * seq_len, rows * labels, rows * (attention + vision.attention), rows * vision.image_tokens)

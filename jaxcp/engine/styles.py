"""Which style of context parallelism suits a run, estimated from data sheets: the traffic, and the work that hides it.

A style's overhead is the time that it adds to attention's own work:

    Ulysses   its all-to-alls, as if no projection hid them, and the empty heads that even out the ranks
    ring      what is left of each transfer once the hop's work is done, and each hop's pass over the running sums

The all-gather style is left out, since cuDNN can't serve it and its memory doesn't fall with `cp`.
"""

from collections import Counter
from dataclasses import dataclass

from jax.sharding import Mesh

from jaxcp.config.schema import Config, ModelConfig
from jaxcp.cp.context import CPContext
from jaxcp.cp.make import context_without_kernels, on_one_host
from jaxcp.cp.ring import hops
from jaxcp.engine.kernels import attention_problem
from jaxcp.models.spec import DenseAttention, LatentAttentionSpec, ModelSpec
from jaxcp.runtime.gpus import Gpu
from jaxcp.runtime.sharding import shard_count

SHORT_DOCUMENT = 8192

# Bytes a second in each direction, by compute capability: NVLink, and the network card that DGX hosts give each GPU.
_LINKS = {8: (300e9, 25e9), 9: (450e9, 50e9), 10: (900e9, 50e9)}
_OF_PEAK = 0.5  # that a fused attention kernel reaches


@dataclass(frozen=True)
class _Estimate:
    spec: ModelSpec
    model: ModelConfig
    batch_size: int
    gpu: Gpu
    cp: CPContext

    def step_seconds(self, document: int) -> float:
        rows = self.batch_size // shard_count(self.cp.mesh, "batch")
        layers = Counter(self.spec.dense_attention_layers).items()
        return rows * sum(count * self._layer_seconds(document, *layer) for layer, count in layers)

    def _layer_seconds(self, document: int, spec: DenseAttention, window: int | None) -> float:
        """For one row, forward and backward."""
        cp, dtype = self.cp, self.model.dtype
        own = attention_problem(cp, 1, spec, dtype, window)
        dim, kv_heads = (own.key_dim + own.value_dim) / 2, float(own.kv_heads)
        if isinstance(spec, LatentAttentionSpec):  # its latents travel, and are as wide as so many heads
            kv_heads = (spec.latent_rank + spec.rotated_dim) / (2 * dim)
        head, size = own.queries * dim, 4 if dtype == "float32" else 2
        seen = min(window or document, document)
        pairs = cp.layout.seq_len * seen * (1 - seen / document / 2)
        each_head = 14 * pairs * dim / (_OF_PEAK * self.gpu.peak_flops[dtype])
        work = each_head * own.heads / own.ring
        least = each_head * spec.heads / (cp.layout.ranks * shard_count(cp.mesh, "heads"))  # with no rank idle

        # q, k, v and out, and the gradient of each.
        traded = head * size * 4 * (own.heads + kv_heads) * (1 - 1 / cp.ulysses)
        transfers = len(hops(cp.layout.split(cp.ulysses)[1], None if self._striped else own.window)) - 1
        passed = 2 * head * kv_heads * (transfers * size + (transfers + (transfers > 0)) * (size + 4))
        sums = transfers * head * own.heads * 4 * 4 / self.gpu.bandwidth  # out and dq, read and written in float32
        return traded / self._link(cp.ulysses) + max(work + sums, passed / self._link(cp.layout.ranks)) - least

    @property
    def _striped(self) -> bool:
        """Whether the ring is likely to run cuDNN, whose layout makes a window take every hop."""
        model = self.model
        return model.attention in ("auto", "cudnn") and model.dtype == "bfloat16" and self.gpu.capability >= 9

    def _link(self, ranks: int) -> float:
        """The slowest between so many neighbouring ranks."""
        inside, between = _LINKS[self.gpu.capability]
        return inside if on_one_host(self.cp.mesh, ranks) else between


def style_overheads(config: Config, spec: ModelSpec, mesh: Mesh, gpu: Gpu | None) -> dict[str, tuple[float, float]]:
    """For each style that differs: its seconds in a step of whole-row documents, and in one of short documents.

    `model.dtype` must be worked out. Without `train.global_batch_size`, each `dp` group is taken to have one row.
    """
    if gpu is None or not spec.dense_attention_layers or mesh.shape["cp"] == 1:
        return {}
    found, groups, seq_len = {}, set(), config.data.seq_len
    for style in ("ring", "ulysses", "hybrid"):
        asked = config.mesh.ulysses if style == "hybrid" else None
        cp = context_without_kernels(mesh, seq_len, style, asked, spec.common_heads)
        if cp.ulysses not in groups:
            estimate = _Estimate(spec, config.model, config.train.global_batch_size or mesh.shape["dp"], gpu, cp)
            found[style] = estimate.step_seconds(seq_len), estimate.step_seconds(min(seq_len, SHORT_DOCUMENT))
        groups.add(cp.ulysses)
    return found


def recommend(overheads: dict[str, tuple[float, float]]) -> str | None:
    return min(overheads, key=lambda style: sum(overheads[style]), default=None)

"""What the check runs and in which order, how long each part should take, and the targets."""

from dataclasses import dataclass
from typing import NamedTuple


class Section(NamedTuple):
    title: str
    about: str
    columns: str


class Target(NamedTuple):
    what: str
    least: float


@dataclass(frozen=True)
class Part:
    """One process. Cases that share Triton programs go together, since each process compiles its own."""

    section: str  # a module of this package, whose `run` takes a case
    cases: tuple[str, ...]
    seconds: float  # what it should take on one core, nearly all of it compiling
    all_gpus: bool = False
    alone: bool = False  # nothing else may use the GPUs meanwhile


_COMPARED = "Case | Mesh | Type | Kernels | Loss | Gradient norm | Worst tensor's gradient | Verdict"
SECTIONS = {
    "kernels": Section(
        "Kernels",
        "The largest relative error of an output or a gradient, against a plain float32 computation. Where there is a "
        "time, it is of one layer forward and backward, with the tiles that tuning chose.",
        "Case | Type | Error | Allowed | Timed on | ms | Tiles | Verdict",
    ),
    "training": Section(
        "Training on one GPU",
        "Two steps of a tiny model of each family on packed rows: the largest relative differences from float32 with "
        "the XLA kernels.",
        _COMPARED,
    ),
    "parallel": Section(
        "Training on all GPUs",
        "The same on a mesh, against one GPU in float32 with the XLA kernels. `command` is `jaxcp train` with its "
        "defaults and a checkpoint. The other cases need several GPUs.",
        _COMPARED,
    ),
    "attention": Section(
        "Attention",
        "Llama-3.1-8B's heads, forward and backward. The baseline is cuDNN's public call on one GPU, with the whole "
        "row as one document. A ring's efficiency is its speed for each GPU, as a share of the same kernel's on one. "
        "The difference is from the baseline's results on the longest document.",
        "Kernel | GPUs | Tokens | Row | ms | TFLOP/s a GPU | Speed of the baseline | Efficiency | Difference | Verdict",
    ),
    "steps": Section(
        "Steps",
        "A recipe's step on one document, cut to four layers for each GPU, with the vocabulary cut in proportion.",
        "Recipe | Mesh | Layers (recomputed) | Tokens | Kernels | Seconds | TFLOP/s a GPU | MFU | Peak memory",
    ),
}
TARGETS = {
    "attention": Target("Our attention on one document, as a share of cuDNN's speed", 0.9),
    "packed ring": Target("Our attention on packed rows in a ring, as a share of cuDNN's speed there", 1.0),
    "ring": Target("A ring of eight on one document, as a share of one GPU's kernel", 0.9),
    "dense": Target("MFU at Llama-3.1-8B's shapes and 131,072 tokens", 0.5),
    "experts": Target("MFU with experts, at Qwen3-30B-A3B's shapes", 0.35),
    "recurrent": Target("MFU with recurrences, at Qwen3.5-9B's shapes", 0.35),
}


def all_parts(gpus: int, cudnn: bool) -> list[Part]:
    """The most informative first. The timings take their tiles from the first six."""

    def each(section: str, seconds: float, *groups: str, **options: bool) -> list[Part]:
        return [Part(section, tuple(group.split()), seconds, **options) for group in groups]

    meshes = "ring allgather", "ulysses hybrid", "expert_parallel dp_tp", "recurrent sparse"
    families = "nemotron_h qwen3_vl", "qwen3_5_moe_text qwen3_5_text", "deepseek_v4", "glm_moe_dsa deepseek_v32"
    dense = "llama mistral qwen2 qwen3", "phi3 smollm3 olmo3 gemma3_text"
    return [
        *each("kernels", 180, "experts"),  # it has the most tiles to try
        *each("kernels", 120, "attention-128", "deltanet", "attention-256", "sparse", "mamba"),
        *each("kernels", 80, *(["cudnn-128", "cudnn-256"] if cudnn else [])),
        *each("parallel", 120, "command", *(meshes if gpus > 1 else []), all_gpus=True),
        *each("training", 100, *families, "qwen3_moe mixtral glm4_moe", "gpt_oss deepseek_v3", *dense),
        *each("training", 100, "gemma4_text ministral3 minimax_m2", "qwen4_text qwen4_moe_text"),
        *each("training", 100, "qwen3_next glm4_moe_lite"),
        *each("kernels", 60, "experts-gpt-oss experts-nemotron", "sparse-v4 sparse-lora"),
        *each("kernels", 40, "attention-64", "attention-latent", "attention-512", *(["cudnn-64"] if cudnn else [])),
        *each("kernels", 60, *(f"{name}-float32" for name in ("attention", "experts", "deltanet", "mamba", "sparse"))),
        *each("attention", 80, "131072 16384", all_gpus=True, alone=True),
        *each("steps", 80, "dense", "experts", "recurrent", all_gpus=True, alone=True),
    ]


def rehearsed_parts() -> list[Part]:
    """A case for each path through this package, in one process for each section."""
    return [
        Part("kernels", ("attention-128", "cudnn-128", "experts", "deltanet", "sparse-v4"), 1),
        Part("parallel", ("command", "ring", "allgather", "ulysses", "hybrid", "expert_parallel"), 1, all_gpus=True),
        Part("training", ("qwen3_vl",), 1),
        Part("attention", ("64",), 1, all_gpus=True, alone=True),
        Part("steps", ("dense", "experts", "recurrent"), 1, all_gpus=True, alone=True),
    ]

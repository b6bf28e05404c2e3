"""Launching a Triton program from JAX: on a GPU through `jax-triton`, and on a CPU in Triton's interpreter."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval
from jaxtyping import Array

from jaxcp.kernels.base import lasting

# KiB of shared memory that a thread block may have, by compute capability. The other GPUs give it 99.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


class Tiles:
    """One way to run a program: its warps, the stages of its loops' pipelines, and values for its tile constants."""

    def __init__(self, warps: int, stages: int, **sizes: int) -> None:
        self.warps, self.stages, self.sizes = warps, stages, sizes

    def options(self, capability: int) -> dict[str, Any]:
        """For Triton's compiler. JAX assembles its PTX with the user's CUDA, which may be older than Triton's."""
        ptx = 87 if capability <= 100 or capability == 120 else 88 if capability in (103, 121) else None  # 12.8, 12.9
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True, "ptx_version": ptx}

    def __getitem__(self, name: str) -> int:
        return self.sizes[name]

    def __repr__(self) -> str:
        sizes = [f"{name.lower()} {size}" for name, size in self.sizes.items()]
        return ", ".join([*sizes, f"{self.warps} warps", f"{self.stages} stages"])


class Launch(NamedTuple):
    """One call of a program. Each mapping is by the names of the program's parameters."""

    name: str
    program: Any
    grid: Callable[[Tiles], tuple[int, ...]]
    candidates: Sequence[Tiles]
    arguments: Mapping[str, Any]  # arrays, tuples of them, numbers, constants, None, and functions of the tiles
    updated: Mapping[str, Array]
    results: Mapping[str, jax.ShapeDtypeStruct]

    @property
    def key(self) -> str:
        """Launches with the same key take the same tiles."""
        return f"{self.name}: {'; '.join(map(repr, self.candidates))}"

    def bound_to(self, tiles: Tiles) -> "Launch":
        """With a value for each argument that depends on the tiles."""
        arguments = {name: x(tiles) if inspect.isfunction(x) else x for name, x in self.arguments.items()}
        return self._replace(arguments=arguments)


@dataclass(frozen=True)
class Launcher:
    """Where programs run, and which tiles were fastest there. It is hashable, as the kernels that hold it must be."""

    capability: int = 90  # 90 is compute capability 9.0
    interpret: bool = False  # needs TRITON_INTERPRET=1 in the environment from before Triton is imported
    tuned: tuple[tuple[str, int], ...] = ()  # for a launch's key, the number of its candidate. The default is the first
    # If given, launches are only noted here.
    log: list[tuple[Launch, Tiles]] | None = field(default=None, compare=False)

    @property
    def shared_kib(self) -> int:
        return _SHARED_KIB.get(self.capability, 99)

    @property
    def multiplies_from_shared(self) -> bool:
        """Hopper and the data-centre Blackwells read a product's operands from shared memory. Others need registers."""
        return 90 <= self.capability < 120

    def with_tiles(self, tuned: Mapping[str, int]) -> "Launcher":
        return replace(self, tuned=tuple(sorted(tuned.items())))

    def __call__(
        self, name: str, program: Any, grid: Callable[[Tiles], tuple[int, ...]], candidates: Sequence[Tiles], /,
        *, results: Mapping[str, jax.ShapeDtypeStruct] = {}, updated: Mapping[str, Array] = {}, flops: float = 0,
        **arguments: Any,
    ) -> dict[str, Array]:  # fmt: skip
        """Run `program`, and return its `results` and what it has made of the arrays that are `updated` in place.

        `candidates` go from the likely fastest to the one that needs the least of the GPU. They must all give the same
        results, apart from rounding. What a program doesn't write of a result holds garbage. `flops` is worth
        giving where the work takes milliseconds.
        """
        in_order = {name: results[name] for name in program.arg_names if name in results}
        launch = Launch(name, program, grid, candidates, arguments, updated, in_order)
        if self.log is not None:
            self.log.extend((launch.bound_to(tiles), tiles) for tiles in candidates)
            return {**updated, **{name: jax.numpy.zeros(like.shape, like.dtype) for name, like in results.items()}}
        tiles = candidates[dict(self.tuned).get(launch.key, 0)]
        launch = launch.bound_to(tiles)
        # JAX hands the GPU the inputs' addresses and then the results', whatever the order of the parameters.
        given = {**launch.arguments, **updated, **results}
        arrays = [name for name in program.arg_names if any(map(is_array, jax.tree.leaves(given.get(name))))]
        assert arrays[len(arrays) - len(results) :] == list(in_order), f"{name} must take its results last"
        if self.interpret:
            from jaxcp.kernels.gpu.interpreter import interpret

            return interpret(launch, tiles)
        with lasting(flops):
            return _on_gpu(launch, tiles, self.capability)


def is_array(argument: object) -> bool:
    return hasattr(argument, "shape") and hasattr(argument, "dtype")


def _on_gpu(launch: Launch, tiles: Tiles, capability: int) -> dict[str, Array]:
    given, outputs = {**launch.arguments, **launch.updated}, {**launch.results, **launch.updated}
    parameters = (parameter.name for parameter in launch.program.params if not parameter.is_constexpr)
    operands = [name for name in parameters for _ in jax.tree.leaves(given.get(name))]
    with jax.named_scope(launch.name), warnings.catch_warnings():
        # It would have us pass a `jax.Ref`, which `jax.checkpoint` can't split between the passes.
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated")
        found = _triton_call()(
            kernel=launch.program,
            name=launch.name,
            grid=launch.grid(tiles),
            out_type=list(outputs.values()),
            input_output_aliases={operands.index(name): list(outputs).index(name) for name in launch.updated},
            backend_options=tiles.options(capability),
            compute_capability=capability,
            **given,
            **tiles.sizes,
        )
    return dict(zip(outputs, found, strict=True))


@cache
def _triton_call() -> Callable[..., list[Array]]:
    """It is imported late, since it needs Python 3.12 and the interpreter does not.

    `jax-triton` 0.4.1 has a rule that keeps a call whose results are unused, so gradient checkpointing would repeat
    attention, and from jax 0.12.1 on that rule raises a TypeError. JAX's default rule is the right one.
    """
    from jax_triton import triton_lib

    partial_eval.dce_rules.pop(triton_lib.triton_kernel_call_p, None)
    return triton_lib.triton_call

"""What sampling needs on each device, from compiling its programs with shapes in place of arrays."""

from typing import Any

import jax
import numpy as np

from jaxcp.engine.decoding import Decoding, Slots
from jaxcp.engine.engine import Engine, shard_bytes
from jaxcp.kernels.attention.mask import Ranges
from jaxcp.runtime.sharding import shard_count


class Rehearsal:
    """Compiles each program in place of running it, and answers with the shapes and shardings of its results."""

    def __init__(self) -> None:
        self.programs: dict[object, jax.stages.Compiled] = {}

    def __call__(self, function: Any, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments[1:])
        key = function, structure, *((np.shape(x), getattr(x, "sharding", None)) for x in leaves)
        if key not in self.programs:
            self.programs[key] = function.lower(*arguments).compile()
        return self.programs[key].out_info


def sampling_needs(engine: Engine) -> dict[str, int]:
    """For one step's prompts, in full rows. The optimizer's state stays where it is."""
    decoding, call = engine.decoding(engine.batch_size, engine.config.num_generations), Rehearsal()
    model, dp = engine.abstract_model, shard_count(engine.mesh, "batch")
    read = decoding.read(model, engine.prompt_batch, Ranges(*np.zeros((2, dp, decoding.prompts), np.int32)), call)
    activations = _bytes(next(iter(call.programs.values())).out_info)  # a layer's input, and the row's positions
    copies, held = decoding.copies(model, call), decoding.slot_shapes(read)
    call(Decoding.run, decoding, model, copies, read, held, Slots.idle(dp, decoding))
    sizes = engine.bytes_per_device
    return {
        "weights": sizes["weights"],
        "optimizer": sizes["optimizer"],
        "gathered weights": _bytes(copies),
        "cache": _bytes((read.notes, held)),
        "activations": 2 * activations + max(map(_temporary, call.programs.values())),
    }


def _temporary(program: jax.stages.Compiled) -> int:
    sizes = program.memory_analysis()
    assert sizes is not None
    return sizes.temp_size_in_bytes


def _bytes(arrays: Any) -> int:
    return sum(map(shard_bytes, jax.tree.leaves(arrays)))

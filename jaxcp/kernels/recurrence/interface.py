"""What every kernel for the linear recurrence offers. Each head has a state S, which is 0 at a document's start:

S ← decay · S
S ← S + u kᵀ        u = v in Mamba-2; u = β (v − S k) under the delta rule
out = S q
"""

from typing import ClassVar, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int

RecurrentState = Float[Array, "batch groups in_group value key"]
Values = Float[Array, "batch seq heads value"]


class Ranks(Protocol):
    """The ranks among which rows are cut into contiguous shards. It must be hashable.

    Each shard turns a state S into `S @ kept + added`. From those, a rank works out the state that it starts from.
    """

    def gather(self, x: Float[Array, "batch ..."]) -> Float[Array, "ranks batch ..."]: ...

    def own(self, batch: int) -> Int[Array, " batch"]:
        """This rank's number, for each row."""


class Steps(NamedTuple):
    q: Float[Array, "batch seq groups key"]
    k: Float[Array, "batch seq groups key"]
    v: Values
    log_decay: Float[Array, "batch seq heads"]
    beta: Float[Array, "batch seq heads"] | None  # None without the delta rule
    starts: Bool[Array, "batch seq"]  # of documents
    follows: Int[Array, " batch"] | None = None  # the earlier row whose last state each row starts from, or -1


class RecurrenceKernel(Protocol):
    name: ClassVar[str]

    def run(self, steps: Steps, ranks: Ranks | None = None) -> Values: ...

"""What a training step asks of an objective."""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from jaxcp.cp.context import CPContext
from jaxcp.data.batch import Batch
from jaxcp.models.decoder import Output
from jaxcp.models.embedding import Head
from jaxcp.objectives.logprobs import Scalar, TokenValues

Losses = dict[str, Scalar]  # "loss", and the objective's metrics
GAP = "sampling/sampling_logp_difference/max"  # between the sampler's log-probabilities and the step's

_OWN_FIELDS = re.compile(
    "step|epoch|loss|grad_norm|learning_rate|tokens_per_second|model_flops_per_second|mfu|peak_memory_bytes|"
    "num_input_tokens_seen|total_flos|train_loss|train_runtime|best_step|perplexity|loss_by_position|eval_.*"
)


class Sum(NamedTuple):
    """Some rows' part of a mean."""

    total: Any
    terms: Any  # how many were added up


Sums = dict[str, list[Sum]]  # the loss and each metric is a sum of means


class Objective(ABC):
    """Each mean's divisor is counted over the whole step beforehand, and each microbatch then adds its part.

    So the result can't depend on the mesh or on accumulation. Batches come in whole rows, and `output` in shards.
    """

    columns: tuple[str, ...] | None = None  # of its batches' records; None if it takes plain documents
    temperature: float = 1.0

    @abstractmethod
    def divisors(self, batch: Batch, cp: CPContext) -> Any:
        """For a step's batch, [microbatch, row, token]. Whatever it returns is handed to `losses`."""

    @abstractmethod
    def losses(self, output: Output, head: Head, batch: Batch, cp: CPContext, divisors: Any) -> Losses:
        """One microbatch's part of the step's."""

    def needed_microbatches(self, batch: Batch) -> Any:
        """How many of a step's, from the first, add anything to its result. None is all."""
        return None

    def sums(self, logprobs: TokenValues, batch: Batch) -> Sums:
        """For evaluation, from whole rows. With none, it reports the cross-entropy of the labels."""
        return {}


def is_reserved(name: str) -> bool:
    """Whether the name is not free for an objective's metric."""
    return bool(_OWN_FIELDS.fullmatch(name))

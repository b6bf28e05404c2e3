"""The loss on `data.eval`."""

import math
from collections.abc import Callable

import jax

from jaxcp.errors import NonFiniteError
from jaxcp.models.decoder import Decoder
from jaxcp.training.fit import require_fit
from jaxcp.training.job import Job


class Evaluation:
    def __init__(self, job: Job) -> None:
        """It is compiled now, so that a batch that is too large is found before training and not after it."""
        setup, self._feed, self._labels = job.setup, job.evaluation_feed(), job.splits["eval"].labels
        batch = setup.step.batch_shapes(*self._feed.shape)
        self._program = jax.jit(setup.step.evaluate).lower(setup.shapes, batch).compile()
        what = f"Evaluating {setup.eval_batch_size} rows at a time (see train.per_device_eval_batch_size)"
        require_fit(self._program, setup.mesh, what, beside=2 * setup.weight_bytes_per_device)

    def loss(self, model: Decoder, step: int, interrupted: Callable[[], object]) -> float | None:
        """The mean over all labels; None if `interrupted` came true first."""
        total = 0.0
        with self._feed.stream(range(self._feed.order.batches_per_epoch)) as batches:
            for batch in batches:
                if interrupted():
                    return None
                total += float(self._program(model, batch))
        if not math.isfinite(total):
            raise NonFiniteError(f"At step {step} the eval loss is {total}. No model was saved.")
        return total / self._labels

"""The loss on `data.eval`."""

import math

import jax

from jaxcp.data.loader import Loader
from jaxcp.data.rows import Rows
from jaxcp.errors import NonFiniteError
from jaxcp.models.decoder import Decoder
from jaxcp.training.fit import require_fit
from jaxcp.training.setup import Setup


class Evaluation:
    def __init__(self, setup: Setup, rows: Rows) -> None:
        """It is compiled now, so that a batch that is too large is found before training and not after it."""
        self._step, self._loader = setup.step, Loader(rows, setup.eval_batch_size)
        self._program = (
            jax.jit(self._step.evaluate).lower(setup.shapes, self._step.batch_shapes(setup.eval_batch_size)).compile()
        )
        what = f"Evaluating {setup.eval_batch_size} rows at a time (see train.per_device_eval_batch_size)"
        require_fit(self._program, setup.mesh, what, beside=2 * setup.weight_bytes_per_device)

    def loss(self, model: Decoder, step: int) -> float:
        """The mean over all labels."""
        with self._loader.stream(range(self._loader.batches_per_epoch), self._step.place) as batches:
            loss = sum(float(self._program(model, batch)) for batch in batches) / self._loader.rows.labels
        if not math.isfinite(loss):
            raise NonFiniteError(f"At step {step} the eval loss is {loss}. No model was saved.")
        return loss

import json

import pytest

from jaxcp.checkpoints.manifest import Totals
from jaxcp.engine.flops import Work
from jaxcp.loop.metrics import Metrics, Rates


def test_a_line_has_the_mean_loss_since_the_last_and_exact_totals_past_2_to_the_31():
    written = []
    metrics = Metrics(written.append, Rates(4, 7_000_000_001, flops=Work(1000, 0, 0), peak_flops=1e15), Totals())
    for loss in (9.0, 1.0, 2.0):
        metrics.count_step(loss, Work(2**31 - 1, 0, 0), seconds=1)
        if loss != 1:
            metrics.log_step(grad_norm=1.0, learning_rate=0.1, peak_memory=5)

    line = json.loads(written[-1])

    assert (line["step"], line["epoch"], line["loss"]) == (3, 0.75, 1.5)
    assert line["num_input_tokens_seen"] == 6_442_450_941
    assert line["total_flos"] == 6 * 6_442_450_941 * 7_000_000_001
    assert line["model_flops_per_second"] == pytest.approx(1000 * line["tokens_per_second"])
    assert line["mfu"] == line["model_flops_per_second"] / 1e15
    assert metrics.summary()["train_loss"] == 4

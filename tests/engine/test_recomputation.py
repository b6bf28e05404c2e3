from types import SimpleNamespace

import pytest

from jaxcp.engine import recomputation


@pytest.mark.parametrize(
    ("vision", "period", "budget", "wanted", "compilations"),
    [
        (0, 1, 100, 0, 1),
        (0, 1, 50, 7, 3),  # 92% of 50 is 46, and 30 + 25 × 0.625 is 45.6
        (0, 4, 50, 8, 3),
        (60, 1, 50, 7, 4),
        (60, 1, 60, 1, 2),
        (0, 1, 20, 32, 2),
    ],
)
def test_the_fewest_layers_that_fit_are_found_in_few_compilations(
    vision, period, budget, wanted, compilations, monkeypatch
):
    compiled = []

    def compile_with(count):
        compiled.append(count)
        return SimpleNamespace(device=30 + (32 - count) * 0.625 + vision * (count == 0))

    monkeypatch.setattr(recomputation.Need, "of", lambda program: program)

    count, program = recomputation.fewest_recomputed(compile_with, range(0, 33, period), budget, vision > 0)

    assert (count, len(compiled)) == (wanted, compilations)
    assert program.device == compile_with(wanted).device

"""Compiled for GPUs that are not here. That shows that the programs fit and never wait, and not speed or values."""

import pytest

from tests.commands.test_h100 import pytestmark, run  # noqa: F401


@pytest.mark.parametrize("case", ["glm-5-with-lora h100", "v4-flash h100", "widest a100", "widest lean"])
def test_sparse_attention_compiles_with_no_wait_for_the_host(case):
    found = run("tests/kernels/compile_sparse_for_h100.py", *case.split(), "bfloat16")

    assert (found["kernels"], found["waits"]) == (["forward", "key_gradient", "query_gradient", "score", "select"], 0)
    assert found["temporary"] < 1.5 * 2**30  # all scores at once would take 4 GB

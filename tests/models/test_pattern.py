from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcp.models.stacks import find_runs


def test_runs_stay_as_checkpoints_have_them():
    assert find_runs("AAAA") == [[range(4)]]
    assert find_runs("MEM*MEM*MMM") == [[range(place, 8, 4) for place in range(4)], [range(8, 11)]]
    assert find_runs("ME*") == [[range(1)], [range(1, 2)], [range(2, 3)]]


@settings(derandomize=True, database=None)
@given(st.text("ME*", min_size=1, max_size=60))
def test_the_runs_give_every_layer_in_order_and_a_stack_is_of_one_kind(pattern):
    runs = find_runs(pattern)

    assert [layer for run in runs for turn in zip(*run, strict=True) for layer in turn] == list(range(len(pattern)))
    assert all(len({pattern[layer] for layer in stack}) == 1 for run in runs for stack in run)

"""What one GPU's recurrent layers are asked in the recipes."""

from jaxcp.kernels.recurrence.triton import TritonRecurrence
from jaxcp.kernels.recurrence.workload import recurrence_workload

KERNEL = TritonRecurrence
CASES = {
    "Qwen3.5-9B": recurrence_workload(
        1, 2**15, 16, ranks=8, key_dim=128, value_dim=128, in_group=2, delta_rule=True, dtype="bfloat16"
    ),
    "Nemotron 3 Nano": recurrence_workload(
        1, 2**14, 8, ranks=16, key_dim=128, value_dim=64, in_group=8, delta_rule=False, dtype="bfloat16"
    ),
}

import subprocess
import sys
from pathlib import Path


def test_the_gpu_benchmark_goes_through_every_part_in_rehearsal():
    script = Path(__file__).parents[1] / "benchmarks/gpu.py"

    done = subprocess.run([sys.executable, script, "--rehearse"], capture_output=True, text=True)

    assert done.returncode == 0 and "FAILED" not in done.stdout, done.stdout + done.stderr
    for part in ("| pallas | 64 |", "| dense | xla library |", "| packed | pallas |", "A step of 4 layers"):
        assert part in done.stdout

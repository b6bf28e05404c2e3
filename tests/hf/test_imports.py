import subprocess
import sys

PROGRAM = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from jaxcp.hf.imports import from_transformers

with ThreadPoolExecutor(2) as pool:
    first = pool.submit(from_transformers, "AddedToken")
    while "transformers" not in sys.modules and not first.done():
        time.sleep(0.001)
    second = pool.submit(from_transformers, "AddedToken")
    print(first.result().__name__, second.result().__name__)
"""


def test_a_thread_gets_its_class_while_another_is_still_importing_transformers():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout == "AddedToken AddedToken\n", done.stderr

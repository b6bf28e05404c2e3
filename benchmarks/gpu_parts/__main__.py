"""`python -m benchmarks.gpu_parts [--rehearse] SECTION CASE ...` runs one part, and `machine` describes the GPUs.

A rehearsal runs on emulated devices at tiny sizes, with Triton's interpreter, and with the tests' stand-in for cuDNN.
"""

import importlib
import json
import os
import runpy
import sys
from importlib.metadata import version
from pathlib import Path

import jax

import jaxcp
from jaxcp.kernels.trial import device_unsupported_reason

from .common import REHEARSAL, device, has_cudnn, reporting_failure, why_no_cudnn


def describe_machine() -> None:
    first = device()
    software = [f"jaxcp {jaxcp.__version__}", f"jax {jax.__version__}", " ".join(first.client.platform_version.split())]
    if not REHEARSAL:
        if first.platform != "gpu":
            sys.exit("JAX finds no GPU. Install jaxcp with its extra cuda12 or cuda13, or pass --rehearse.")
        if why := device_unsupported_reason(first, 8):
            sys.exit(f"This check {why}.")
        from jaxcp.kernels.attention import cudnn_calls

        software.append(f"cuDNN {cudnn_calls.version()}")
    software.append(f"Triton {version('triton')}")
    if why := why_no_cudnn():
        software[-1] += f". The cuDNN kernel is left out: it {why}"
    facts = {"gpus": jax.device_count(), "kind": first.device_kind, "cudnn": has_cudnn()}
    print(json.dumps(facts | {"software": ", ".join(software)}))


def main() -> None:
    section, *cases = (word for word in sys.argv[1:] if word != "--rehearse")
    if REHEARSAL:
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # the programs are tiny: compiling is the cost
        if jax.__version_info__ < (0, 11):
            os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
        runpy.run_path(str(Path(__file__).parents[2] / "tests" / "cudnn_double.py"))["install"]()
    if section == "machine":
        return describe_machine()
    device()  # jaxcp gives XLA its flags before anything else starts JAX
    for case in cases:
        with reporting_failure(case):
            importlib.import_module(f".{section}", __package__).run(case)


try:
    main()
except jaxcp.UserError as error:
    sys.exit(str(error))

import os

import jax
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TRITON_INTERPRET"] = "1"  # tests that compile for a GPU, or run on one, do so in another process
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # the programs are tiny: compiling them is the cost
if jax.__version_info__ < (0, 11):  # the older code generator compiles twice as fast
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def _private_cache_and_eight_devices(tmp_path_factory):
    from jaxcp import make_mesh

    os.environ["JAXCP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Many tests, and the processes that they start, run the same program. Each worker has a folder within the run's.
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    compiled = {
        "compilation_cache_dir": str(shared / "xla"),
        "persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in compiled.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)
    make_mesh(cp=8)

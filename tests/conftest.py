import os

import jax
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # the programs are tiny: compiling them is the cost
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def _private_cache_and_eight_devices(tmp_path_factory):
    from jaxcp import make_mesh

    os.environ["JAXCP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    make_mesh(cp=8)

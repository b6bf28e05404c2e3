import gc
import os
import re
from pathlib import Path

import jax
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would compile its plain operations
os.environ["TRITON_INTERPRET"] = "1"  # tests that compile for a GPU, or run on one, do so in another process
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # the programs are tiny: compiling them is the cost
if jax.__version_info__ < (0, 11):  # the older code generator compiles twice as fast
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(200_000)  # with the default, collecting takes a quarter of the time of tracing

# `make test` leaves these out. The longest go first, so that the workers finish together.
_SLOW = """
    commands/test_h100 test_images hf/test_families test_generate test_trees engine/test_step test_hosts test_published
    test_benchmarks test_docs test_failures engine/test_kernels test_public test_objectives engine/test_engine
    models/test_sparse_attention test_tokens checkpoints/test_formats loop/test_online commands/test_plan
    kernels/test_triton_recurrence kernels/test_cudnn kernels/test_kernels models/test_experts kernels/test_select
    cp/test_trees loop/test_best kernels/test_sparse test_verify test_packed test_expert_adapters
    kernels/test_triton_experts engine/test_muon test_buckets hf/test_wrapped
    cp/test_recurrence checkpoints/test_storage loop/test_policy loop/test_tools loop/test_servers
"""
# Only `make test-thorough` runs these. Each is a further case of something that `make test-all` has too.
_THOROUGH = re.compile(
    r"test_random_trees.*-(delta rule|mamba)-triton|test_plan_names_more_gpus|test_recipes_take.*\[recompute"
    r"|test_a_notebook_runs.*\[(agents|chat|grpo)|test_two_processes_share_images\[mesh.cp"
    r"|test_peft_puts_the_adapter.*idefics3|test_the_kernel_compiles_for_other_heads"
    r"|test_a_step_on_any_mesh.*\[mesh.cp=(4|2 mesh...=2)\]"
    r"|test_peft_loads_an_adapter_of_every.*qwen3_5_moe|test_a_hybrid_continues_on_another_mesh"
    r"|test_two_processes_draw|test_from_pefts_adapter.*gpt_oss|test_loss_gradients_and_saved.*qwen4_moe"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    order = {Path(__file__).parent / f"{name}.py": number for number, name in enumerate(_SLOW.split())}
    for item in items:
        if item.path in order:
            item.add_marker("slow")
        if _THOROUGH.search(item.name):
            item.add_marker("thorough")
    items.sort(key=lambda item: order.get(item.path, len(order)))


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

"""The speed of a recipe's step, with `cp` over all GPUs. On eight, a model of 32 layers is whole."""

from pathlib import Path

import jax
import numpy as np

import jaxcp
from jaxcp.config.load import load_config
from jaxcp.config.schema import Config
from jaxcp.data.batch import Batch
from jaxcp.engine.build import make_engine
from jaxcp.engine.engine import Engine
from jaxcp.engine.flops import Work, total_flops
from jaxcp.engine.kernels import Trials
from jaxcp.hf.source import open_source
from jaxcp.models.initial_weights import initialize
from jaxcp.models.spec import ModelSpec
from jaxcp.runtime.gpus import peak_flops
from jaxcp.runtime.memory import Need, device_capacity, gigabytes, peak_memory

from ..models import TINY_FOR_GPUS
from .common import REHEARSAL, figure, has_cudnn, least_seconds, mesh_of, ranks, row
from .kernels import trial_of
from .training import kernels_of, needs

RECIPES = Path(__file__).parents[2] / "configs"
CASES = {  # the recipe, the size of its heads, and the cases of the section `kernels` for its other layers
    "dense": ("llama-3.1-8b-128k", 128, {}),
    "experts": ("qwen3-30b-a3b-256k", 128, {"experts": "experts"}),
    "recurrent": ("qwen3.5-9b-256k", 256, {"recurrence": "deltanet"}),
}
LARGE_GPU = 70e9  # bytes. A smaller one gets half of the layers and a quarter of the tokens


def run(case: str) -> None:
    mesh = jaxcp.make_mesh(dp=1, cp=1 if REHEARSAL else ranks())
    capacity, recipe = device_capacity(mesh), CASES[case][0]
    large = capacity is None or capacity >= LARGE_GPU
    config = cut_config(case, mesh.size, large)
    if REHEARSAL:
        tiny = TINY_FOR_GPUS[config.model.config["model_type"]]
        config = config.changed(model={"config": tiny}, data={"seq_len": 64})
    source = open_source(config.model)
    engine = make_engine(config, source, mesh, _trials(case, source.spec))
    program = engine.compile_step(capacity)
    layers, tokens = len(engine.spec.layers), f"{config.data.seq_len:,}"
    cells = recipe, mesh_of(engine), f"{layers} ({engine.recomputed_layers})", tokens, kernels_of(engine)
    if why := Need.of(program).shortfall(capacity):
        return row(*cells, f"{'FAILED' if large else 'left out'}: it {why}")
    took, work = _time(engine)
    flops, peak = total_flops(engine.flop_rates, work) / took, peak_flops(mesh, engine.config.model.dtype)
    speed = f"{took:.2f}", f"{flops / mesh.size / 1e12:.0f}", f"{flops / peak:.0%}" if peak else "unknown"
    row(*cells, *speed, gigabytes(peak_memory(mesh) or np.nan))
    figure(case, flops / peak if peak else None, f"{mesh_of(engine)}; {layers} layers, {tokens} tokens", large)


def cut_config(case: str, gpus: int, large: bool) -> Config:
    config = load_config(RECIPES / f"{CASES[case][0]}.yaml", ["model.path=null"])
    fields, length = config.model.config, 2**17 if case == "dense" else max(2**15, gpus * 2**14)
    layers = min((4 if large else 2) * gpus, fields["num_hidden_layers"])
    vocab = fields["vocab_size"] * layers // fields["num_hidden_layers"] // 128 * 128
    return config.changed(
        model={"config": fields | {"num_hidden_layers": layers, "vocab_size": vocab}},
        mesh={"cp": gpus},
        data={"seq_len": length if large else length // 4},
        train={"global_batch_size": 1, "gradient_accumulation_steps": 1},
    )


def _trials(case: str, spec: ModelSpec) -> Trials:
    """From these the step chooses its kernels as a run does, without the minutes that tuning them again would take."""
    _, head_dim, others = CASES[case]
    if REHEARSAL:  # it tries one size of head, and float32 is not for cuDNN
        attention = [trial_of("attention-128")]
    else:
        attention = [trial_of(f"{name}-{head_dim}") for name in ("attention", "cudnn")[: 1 + has_cudnn()]]
    layers = {kind: [trial_of(others[kind])] if kind in others else [] for kind in needs(spec)}
    return layers | {"attention": attention}


def _time(engine: Engine) -> tuple[float, Work]:
    engine.start(initialize(engine.abstract_model, 0))
    length = engine.config.data.seq_len
    ids = np.random.default_rng(0).integers(engine.spec.vocab, size=(1, 1, length), dtype=np.int32)
    ones, positions = np.ones_like(ids), np.arange(length, dtype=np.int32)[None, None]
    batch = Batch(ids, np.roll(ids, -1), ones.astype(np.float32), ones, positions)
    batch, results = jax.device_put(batch, engine.train_batch.input_ids.sharding), []
    took = least_seconds(lambda: results.append(engine.step(batch, 1e-5)), 3)  # the first also loads the programs
    last = results[-1]
    if not np.isfinite([last.loss, last.grad_norm]).all():
        raise FloatingPointError(f"The loss is {last.loss}, and the gradient's norm is {last.grad_norm}.")
    return took, last.work

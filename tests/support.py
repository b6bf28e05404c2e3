"""Independent references, and small inputs, that the tests share."""

import itertools
import json
import os
import re
import socket
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxcp import make_mesh
from jaxcp.config.load import load_config
from jaxcp.data.batch import Batch
from jaxcp.engine.build import make_engine
from jaxcp.hf.hub import write_json
from jaxcp.hf.source import open_source
from jaxcp.hf.vision.image_processor import ImageProcessor
from jaxcp.hf.weights.writing import as_published, cast, write_weights
from jaxcp.models.weights import gathered_tensors, map_weights, named_weights, with_weights

TINY = {
    "model_type": "llama",
    "vocab_size": 97,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
}

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 11}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 16,
    "rms_norm_eps": 1e-3,  # heads this small often give nearly 0, and the norm would magnify the rounding in that
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_LATENT = _EXPERTS | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
_LATENT |= {"num_key_value_heads": 6, "q_lora_rank": 10, "kv_lora_rank": 7}
_LATENT |= {"qk_nope_head_dim": 5, "qk_rope_head_dim": 4, "v_head_dim": 3}
# With few heads, many of an indexer's scores are exactly 0, and torch breaks such ties as it likes.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 8, "index_topk": 11}
_QWEN4 = _QWEN3_5 | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
_QWEN4 |= {"hc_count": 2, "hc_lowrank": 5, "indexer_n_heads": 24, "indexer_head_dim": 16}
_QWEN4 |= {"indexer_budget": 12, "indexer_compress_ratio": 3}
_GROWTH = {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
# What each of the newer families adds to TINY.
NEWER = {
    "qwen3_moe": _EXPERTS | {"num_experts": 5, "head_dim": 8},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "hidden_size": 32, "intermediate_size": 32}
    | {"head_dim": 8, "sliding_window": 9, "swiglu_limit": 2.0},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 13},
    "nemotron_h": _EXPERTS
    | {"hybrid_override_pattern": "MEME*-", "head_dim": 8, "moe_shared_expert_intermediate_size": 13}
    | {"mamba_num_heads": 6, "mamba_head_dim": 4, "n_groups": 3, "ssm_state_size": 8, "chunk_size": 16},
    "gemma3_text": {"head_dim": 8, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"pad_token_id": 3, "eos_token_id": 2},
    "smollm3": {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2, "no_rope_layer_interval": 2},
    "olmo3": {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "eos_token_id": 2},
    "mixtral": {"num_local_experts": 5},
    "glm4_moe": _EXPERTS | {"n_routed_experts": 6, "head_dim": 8},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | _INDEXER,
    "glm_moe_dsa": _LATENT | _INDEXER | {"first_k_dense_replace": 0, "indexer_types": ["full", "shared"]},
    "deepseek_v4": _INDEXER
    | {"n_routed_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 11, "swiglu_limit": 1.5}
    | {"num_key_value_heads": 1, "head_dim": 12, "qk_rope_head_dim": 4, "q_lora_rank": 10, "sliding_window": 9}
    | {"o_groups": 3, "o_lora_rank": 5, "hc_mult": 2, "hc_sinkhorn_iters": 3, "num_hash_layers": 1}
    | {"compress_ratios": [4, 128], "compress_rate_hca": 7},
    "gemma4_text": {"head_dim": 8, "global_head_dim": 12, "sliding_window": 9, "final_logit_softcapping": 2.0}
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 97, "use_double_wide_mlp": True}
    | {"rms_norm_eps": 1e-2},  # as for Qwen3.5
    "qwen3_next": _QWEN3_5 | _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 13},
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4 | _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 13},
    "minimax_m2": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 8, "rotary_dim": 4}
    | {"bos_token_id": 1, "eos_token_id": 2},
    "glm4_moe_lite": _LATENT,
    "ministral3": {"head_dim": 8, "max_position_embeddings": 128}
    | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0} | _GROWTH},
}


def tiny(family, **options):
    return TINY | {"model_type": family} | NEWER.get(family, {}) | options


def dense_mask(segments, window=None):
    """[batch, query, key], straight from the definition."""
    query, key = np.indices((segments.shape[1],) * 2)
    near = (key <= query) & (query - key < (window or len(query)))
    return near & (segments[:, :, None] == segments[:, None, :]) & (segments[:, :, None] > 0)


def dense_attention(q, k, v, mask):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -1e30)) * mask[:, None]
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


@partial(jax.jit, static_argnums=0)
def with_gradients(attention, q, k, v, dout):
    """(out, dq, dk, dv)"""
    out, pullback = jax.vjp(attention, q, k, v)
    return out, *pullback(dout)


def random_qkv(batch, seq, heads, kv_heads, dim=8, seed=0):
    """q, k, v and a cotangent for the output."""
    random = np.random.default_rng(seed)
    return [random.standard_normal((batch, seq, n, dim), np.float32) for n in (heads, kv_heads, kv_heads, heads)]


def segments_of(rows, seq):
    """Rows given as lists of document lengths; the rest is padding."""
    filled = [np.repeat(np.arange(1, len(row) + 1), np.array(row, int)) for row in rows]
    return np.stack([np.pad(row, (0, seq - len(row))) for row in filled])


def random_documents(lengths, seed=0, vocab=97):
    """Tokenized rows, the first third of each without labels."""
    random = np.random.default_rng(seed)
    documents = [random.integers(vocab, size=length).tolist() for length in lengths]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]} for ids in documents]


def batch_of(rows, seq):
    """Rows given as lists of documents."""

    def column(values, fill):
        joined = [[value for pair in enumerate(row, 1) for value in values(*pair)] for row in rows]
        return np.array([row + [fill] * (seq - len(row)) for row in joined], np.int32)

    targets = column(lambda _, document: [*document["labels"][1:], -100], -100)
    return Batch(
        input_ids=column(lambda _, document: document["input_ids"], 0),
        targets=targets,
        loss_weights=(targets != -100).astype(np.float32),
        segment_ids=column(lambda number, document: [number] * len(document["input_ids"]), 0),
        position_ids=column(lambda _, document: range(len(document["input_ids"])), 0),
    )


def placed(engine, batch):
    """Whole rows, as the microbatches of a step on the mesh."""
    like = engine.train_batch.input_ids
    return jax.device_put(jax.tree.map(lambda x: x.reshape(like.shape), batch), like.sharding)


def fill(module, value):
    """A copy in which each weight is `value(path, spec)`."""
    return with_weights(module, map_weights(value, nnx.state(module)))


_PORTS = itertools.count(10000 + os.getpid() % 100 * 100)


def free_port():
    """Below those that the system hands out: another test's sockets could get one of those before it is used."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tiny_config(folder, documents=(), seq_len=32, model=None, **train):
    """A config as a mapping, with its data written to `folder`."""
    return {
        "output_dir": folder / "run",
        "model": {"path": model} if model else {"config": TINY},
        "data": {"train": write_jsonl(folder / "train.jsonl", documents), "seq_len": seq_len, "shuffle": False},
        "train": {"global_batch_size": 2} | train,
    }


def engine_for(overrides="", *, model=None, seq_len=32, rows=2, image_tokens=0):
    """The parts of a step, with no files."""
    raw = {
        "output_dir": "unused",
        "model": model or {"config": TINY},
        "data": {"train": "unused", "seq_len": seq_len},
        "train": {"global_batch_size": rows},
    }
    config = load_config(raw, overrides.split())
    source = open_source(config.model)
    if image_tokens:
        source = source.with_vision(ImageProcessor(source.fields, source.folder, {}), image_tokens, trained=True)
    return make_engine(config, source, make_mesh(dp=config.mesh.dp, cp=config.mesh.cp, tp=config.mesh.tp))


def unpadded(model):
    """Each weight of a model, or of its gradient, as NumPy."""
    return {
        path: np.asarray(weight.get_value())[tuple(map(slice, weight.spec.full_shape))]
        for path, weight in named_weights(model).items()
    }


def save_model(folder, model, source, dtypes, **options):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", source.fields)
    write_weights(folder, as_published(folder, cast(gathered_tensors(model), dtypes.get), {}), **options)


def logged(run, key="loss"):
    """The lines of a run's metrics that have `key`."""
    return [line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if key in line]


def assert_same_steps(got, want):
    assert [line["step"] for line in got] == [line["step"] for line in want]
    for key in ("loss", "grad_norm", "learning_rate", "num_input_tokens_seen"):
        assert [line[key] for line in got] == pytest.approx([line[key] for line in want], rel=5e-5), key


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def array_shapes(program):
    """The shape of each floating-point array in a compiled program, as one device holds it."""
    return {tuple(map(int, dims.split(","))) for dims in re.findall(r"f(?:32|16)\[([\d,]+)\]", program.as_text())}


def reference_libraries():
    return pytest.importorskip("torch"), pytest.importorskip("transformers")


def save_reference_model(folder, fields, dtype="float32", **save_options):
    """A random model made by transformers, whose biases and norms are random too."""
    torch, transformers = reference_libraries()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)))
    )
    with torch.no_grad():
        correction_biases = [
            buffer for name, buffer in model.named_buffers() if "correction" in name or "scalar" in name
        ]
        for parameter in (*model.parameters(), *correction_biases):
            parameter += 0.1 * torch.randn_like(parameter)
        for table in (buffer for name, buffer in model.named_buffers() if name.endswith("tid2eid")):
            table.random_(model.config.n_routed_experts)  # some tokens get one expert twice
        for name, parameter in model.named_parameters():
            parameter -= 5 * name.endswith("A_log")  # so that a state lasts from shard to shard
    model.to(getattr(torch, dtype)).save_pretrained(folder, **save_options)
    return folder


def load_reference_model(folder):
    torch, transformers = reference_libraries()
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        output_loading_info=True,
        experts_implementation="eager",  # it takes odd sizes
    )
    assert not any(info.values()), info
    return model


def reference_loss(model, documents):
    """The mean over all labels, with each document run alone."""
    torch, _ = reference_libraries()
    total, count = 0, 0
    for document in documents:
        ids, labels = torch.tensor([document["input_ids"]]), torch.tensor(document["labels"][1:], dtype=torch.long)
        total += torch.nn.functional.cross_entropy(model(ids, use_cache=False).logits[0, :-1], labels, reduction="sum")
        count += int((labels != -100).sum())
    return total / count


def run_trainer(model, documents, out, **recipe):
    torch, transformers = reference_libraries()

    def collate(rows):
        def padded(values, fill):
            return torch.tensor([(values(row) + [fill] * 48)[:48] for row in rows])

        return {"input_ids": padded(lambda row: row["input_ids"], 0), "labels": padded(lambda row: row["labels"], -100)}

    options = {"train_sampling_strategy": "sequential", "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    args = transformers.TrainingArguments(out, per_device_train_batch_size=2, **options, **recipe)
    trainer = transformers.Trainer(model, args, collate, documents)
    trainer.train()
    return trainer

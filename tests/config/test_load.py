import dataclasses
from pathlib import Path

import pytest

from jaxcp import UserError
from jaxcp.config.load import PRESETS, load_config
from jaxcp.config.training import TrainConfig
from tests.support import reference_libraries

YAML = "output_dir: out\nmodel:\n  path: m\ndata:\n  train: a.jsonl\n  seq_len: 8\ntrain:\n  global_batch_size: 2\n"


@pytest.fixture
def load(tmp_path):
    def read(*overrides, content=None):
        (tmp_path / "run.yaml").write_bytes(YAML.encode() if content is None else content)
        return load_config(tmp_path / "run.yaml", overrides)

    return read


def test_overrides_are_yaml_as_people_write_it(load):
    config = load(
        "train.learning_rate=1e-4",
        "train.max_steps=1e3",
        "model.config.rope_scaling.factor=4e0",
        "output_dir=2026-01-31",
        "data.train=*.jsonl",
        "data.eval=[a=1.txt, b]",
    )

    assert (config.train.learning_rate, config.train.max_steps) == (1e-4, 1000)
    assert config.model.config == {"rope_scaling": {"factor": 4.0}}
    found = [config.flat()[key] for key in ("output_dir", "data.train", "data.eval")]
    assert found == ["2026-01-31", ["*.jsonl"], ["a=1.txt", "b"]]


@pytest.mark.parametrize("name", ["2026", "2026_01_31", "0123", "12:30"])
def test_a_folder_that_looks_like_a_number_keeps_its_name(load, name):
    config = load(f"output_dir={name}", "data.seq_len=131_072")
    assert (config.output_dir, config.data.seq_len) == (name, 131072)


def test_a_config_saved_on_windows_reads_the_same(load):
    assert load(content=(YAML + "mesh:\n").replace("\n", "\r\n\r\n").encode("utf-8-sig")) == load()


def test_defaults_are_those_of_training_arguments():
    _, transformers = reference_libraries()
    theirs = {field.name: field.default for field in dataclasses.fields(transformers.TrainingArguments)}
    ours = {name: field.default for name, field in TrainConfig.model_fields.items()}

    differing = {name for name in ours if (ours[name] or None) != (theirs.get(name) or None)}

    assert ours["report_to"] == [] and theirs["report_to"] == "none"
    assert differing - {"report_to"} == {
        "optim",  # theirs is the same rule, fused
        "logging_steps",
        "eval_strategy",
        "gradient_checkpointing",
        "save_minutes",
        "per_device_train_batch_size",
        "per_device_eval_batch_size",
    }


def test_pasted_training_arguments_are_taken_where_that_is_exact(load):
    pasted = ("optim=adamw_torch_fused", "bf16=true", "fp16=false", "save_strategy=no", "eval_strategy=no", "fsdp=''")
    assert load(*(f"train.{setting}" for setting in pasted)) == load("model.dtype=bfloat16", "train.save_strategy='no'")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("train.learning_rte=1", "learning_rte.*train.learning_rate"),
        ("train.seq_len=1", "train.seq_len.*data.seq_len"),
        ("trian.seed=1", "trian.*Did you mean train"),
        ("mesh.ulysses=1", "mesh.cp_style=hybrid"),
        ("mesh.cp_style=rnig", "rnig.*'ring'"),
        ("mesh.cp=0", "mesh.cp is 0.*equal to 1"),
        ("mesh.cp=true", "mesh.cp is True"),
        ("mesh=4", "mesh is 4.*section"),
        ("mesh.cp", "key=value"),
        ("data.seq_len.x=1", "seq_len is 8"),
        ("data.train=[a", "not valid YAML"),
        ("model.path=null", "model.path.*model.config"),
        ("train.learning_rate=.nan", "finite"),
        ("train.per_device_train_batch_size=1", "both are set"),
        ("train.global_batch_size=null", "neither is set"),
        ("train.max_steps=0", "max_steps is 0"),
        ("train.logging_steps=2.5", "whole number"),
        ("train.eval_steps=5", "data.eval is not set"),
        ("train.lr_scheduler_type=cosine_with_min_lr", "min_lr_rate"),
        ("train.lr_scheduler_kwargs.min_lr=0", "linear schedule takes no options"),
        ("train.use_galore=true", r"use_galore\. jaxcp has no such setting\.$"),
        ("train.optim=adafactor", "adafactor.*muon|muon.*adafactor"),
        ("train.fsdp=full_shard", "mesh.fsdp=true"),
        ("train.warmup_ratio=2", "fraction below 1"),
        ("train.bf16=true model.dtype=float32", "model.dtype alone"),
        ("train.eval_strategy=no data.eval=b.txt", "data.eval=null"),
        ("train.report_to=tensorbord", "tensorbord.*Did you mean tensorboard"),
        ("model.lora.use_dora=true", "use_dora.*not supported"),
        ("train.lr_scheduler_type=polynomial", "polynomial.*not supported"),
        ("train.lr_scheduler_type=warmup_stable_decay", "needs num_decay_steps"),
        ("train.load_best_model_at_end=true", "data.eval is not set"),
        ("data.eval.a=b.txt train.metric_for_best_model=b_loss", "b_loss.*eval_a_loss"),
        ("data.train=[{path:a}]", "data.train.path"),
        ("data.eval=b.txt data.eval_fraction=0.1", "leave data.eval out"),
    ],
)
def test_a_mistake_names_the_key_and_what_would_work(load, overrides, words):
    with pytest.raises(UserError, match=words):
        load(*overrides.split())


TRL = b"""
model_name_or_path: m
torch_dtype: bfloat16
attn_implementation: flash_attention_2
use_peft: true
lora_r: 4
lora_target_modules: [all-linear]
dataset_name: someone/chats
dataset_config: en
max_length: 8
packing: false
output_dir: out
per_device_train_batch_size: 2
warmup_ratio: 0.1
use_liger_kernel: true
dataloader_num_workers: 4
"""


def test_a_config_of_trl_loads_with_one_note(load):
    config = load(content=TRL)

    (note,) = config.notes()
    assert note.endswith("attn_implementation, use_liger_kernel, dataloader_num_workers")
    assert (
        config.flat()
        == load(
            "model={path: m, dtype: bfloat16, lora: {r: 4, alpha: 32, dropout: 0.05, target_modules: all-linear}}",
            "data={train: {path: someone/chats, subset: en}, seq_len: 8, packing: false}",
            "train={per_device_train_batch_size: 2, warmup_steps: 0.1}",
        ).flat()
    )


def test_all_mistakes_are_reported_at_once_and_without_their_echoes(load):
    mistakes = b"optim: adafactor\nneftune_noise_alpha: 5\nlerning_rate: 1\neval_steps: 5\nseed: many\n"
    with pytest.raises(UserError, match="has 6 mistakes") as raised:
        load(content=TRL.replace(b"max_length", b"max_lenght") + mistakes)
    for words in ("adafactor", "neftune", "mean train.learning_rate", "mean data.seq_len", "data.eval is not", "many"):
        assert words in str(raised.value)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
FILES = {
    "line 9.*given twice": YAML + "train: {}",
    "line 2": "model:\n\tpath: m",
    "needs the sections": "",
    "data.seq_len is not set": YAML.replace("seq_len: 8", ""),
    "16 levels": "[" * 10**5,
    "10,000 values": LAUGHS,
    "values or": "a: &a [*a]",
    "constructor": "a: !!python/object/apply:os.getcwd []",
}


@pytest.mark.parametrize("words", FILES)
def test_a_file_that_is_no_config_is_refused(load, words):
    with pytest.raises(UserError, match=words):
        load(content=FILES[words].encode())


def test_a_missing_file_names_the_presets():
    with pytest.raises(UserError, match=r"absent\.yaml.*demo"):
        load_config("absent.yaml")


@pytest.mark.parametrize("source", [*PRESETS, *sorted(Path(__file__).parents[2].glob("configs/*.yaml"))], ids=str)
def test_shipped_configs_load_and_load_again_as_they_are_stored(source):
    config = load_config(source)
    assert load_config(config.model_dump()) == config

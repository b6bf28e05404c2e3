"""Each loss against TRL's, on the log-probabilities of one torch model. torch carries both gradients to its weights."""

import json

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp.config.load import load_config
from jaxcp.config.objective import ObjectiveConfig
from jaxcp.data.batch import REFERENCE, empty_batch
from jaxcp.objectives.function import FunctionObjective
from jaxcp.objectives.labels import segment_totals
from jaxcp.objectives.make import make_objective
from tests.completions import logprobs_alone, random_groups, random_pairs, rows_of, save_model_for_trl, trl_trainer
from tests.support import load_reference_model, reference_libraries, relative_error, segments_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model_for_trl(tmp_path_factory.mktemp("model"))


def moved(model):
    """As if it had been trained a little."""
    torch, _ = reference_libraries()
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def assert_as_trl(trainer, want, folder, records, kind, settings, tmp_path):
    torch, _ = reference_libraries()
    model, config = trainer.model, ObjectiveConfig.model_validate({"type": kind} | settings)
    overrides = " ".join(
        f"objective.{key}={json.dumps(x, separators=',:')}" for key, x in ({"type": kind} | settings).items()
    )
    rows = rows_of(tmp_path, records, overrides)
    batch = rows.batch(np.arange(len(rows)))
    objective, listed = make_objective(config, True), batch.records.places >= 0
    labelled = np.nonzero(listed)[0], batch.records.places[listed]
    assert len(set(zip(*labelled, strict=True))) == listed.sum()
    kept = np.concatenate([np.concatenate(record.get("completion_mask", [[]])) for record in records]).astype(bool)

    def at_labels(model):
        found = torch.cat([x for record in records for x in logprobs_alone(model, record, config.temperature)])
        return found[kept] if len(kept) else found

    def means(logprobs):
        found = {name: sum(x.total / x.terms for x in parts) for name, parts in objective.sums(logprobs, batch).items()}
        return found["loss"], found

    own, logprobs = at_labels(model), np.zeros(batch.shape, np.float32)
    logprobs[labelled] = own.detach().numpy()
    if config.uses_reference:
        batch.records.columns[REFERENCE][listed] = at_labels(load_reference_model(folder)).detach().numpy()
    dlogprobs, got = jax.jit(jax.grad(means, has_aux=True))(logprobs)

    theirs = {name: values[-1] for name, values in trainer._metrics["train"].items()} | {"loss": want.item()}
    assert {name: float(x) for name, x in got.items()} == pytest.approx({x: theirs[x] for x in got}, rel=2e-5, abs=2e-5)
    ours = torch.autograd.grad(own, list(model.parameters()), torch.tensor(np.array(dlogprobs)[labelled]))
    assert max(map(relative_error, ours, torch.autograd.grad(want, list(model.parameters())))) < 1e-4
    return got


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": ["sigmoid_norm"], "beta": 2.0},
        {"loss_type": ["hinge"], "beta": 1.5},
        {"loss_type": ["ipo", "sft"], "loss_weights": [0.25, 3.0], "beta": 0.5},
    ],
    ids=str,
)
def test_dpo_has_trls_loss_metrics_and_gradients(folder, settings, tmp_path):
    pairs = random_pairs()
    trainer = trl_trainer("dpo", folder, tmp_path, pairs, **settings)

    want = trainer._compute_loss(moved(trainer.model).train(), trainer.data_collator(pairs), False)

    assert len(assert_as_trl(trainer, want, folder, pairs, "dpo", settings, tmp_path)) == 7


@pytest.mark.parametrize(
    ("settings", "has_logprobs"),
    [
        ({"epsilon_high": 0.28}, True),
        ({"loss_type": "grpo", "beta": 0.3, "temperature": 0.7, "scale_rewards": "none"}, True),
        ({"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05}, True),
        ({"loss_type": "cispo", "epsilon_high": 1.1}, True),
        ({"loss_type": "cispo"}, "stale"),
        ({"delta": 10.0}, "stale"),
        ({"importance_sampling_level": "sequence", "delta": 3.0}, "stale"),
        ({"delta": None, "beta": 0.1}, "stale"),
        ({"beta": 0.1}, False),
    ],
    ids=str,
)
def test_grpo_has_trls_loss_metrics_and_gradients(folder, settings, has_logprobs, tmp_path):
    torch, _ = reference_libraries()
    groups, sampler = random_groups(), load_reference_model(folder)
    for group in groups:
        group["logprobs"] = [x.tolist() for x in logprobs_alone(sampler, group, settings.get("temperature", 1))]
    trainer = trl_trainer("grpo", folder, tmp_path, [{"prompt": ""}], **settings)
    trainer.current_gradient_accumulation_steps = 1

    def padded(values, side="right"):
        each = [torch.tensor(x) for group in groups for x in values(group)]
        return torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side=side)

    reference = padded(lambda group: group["logprobs"])
    for completion in groups[0]["logprobs"] if has_logprobs == "stale" else ():
        completion[0] -= 9
    rewards, sampled = torch.tensor([group["rewards"] for group in groups]), padded(lambda group: group["logprobs"])
    spread = 1 if settings.get("scale_rewards") == "none" else rewards.std(1, keepdim=True) + 1e-4
    inputs = {
        "prompt_ids": padded(lambda group: [group["prompt_ids"]] * 3, "left"),
        "prompt_mask": padded(lambda group: [[1] * len(group["prompt_ids"])] * 3, "left"),
        "completion_ids": padded(lambda group: group["completion_ids"]),
        "completion_mask": padded(lambda group: [[1] * len(ids) for ids in group["completion_ids"]]),
        "tool_mask": (mask := padded(lambda group: group["completion_mask"])),
        "num_items_in_batch": mask.sum(),
        "advantages": ((rewards - rewards.mean(1, keepdim=True)) / spread).flatten(),
        "ref_per_token_logps": reference,
        "old_per_token_logps": sampled if has_logprobs else None,
    }
    want = trainer._compute_loss(moved(trainer.model).train(), inputs)

    records = [group | {"logprobs": group["logprobs"] if has_logprobs else None} for group in groups]
    got = assert_as_trl(trainer, want, folder, records, "grpo", settings, tmp_path)
    assert (max(value for name, value in got.items() if "clip" in name) > 0) == bool(has_logprobs)


@pytest.mark.parametrize(
    ("settings", "model", "sampler", "reference", "loss", "gradient"),
    [
        ({}, -5, -20, 0, 10, 0),
        ({"importance_sampling_level": "sequence"}, -5, -80, 0, 10, 0),
        ({"loss_type": "cispo"}, -5, -20, 0, -25, 5),
        ({"beta": 1}, -5, -20, -6, 10 + 10 / np.e, 10),
        ({"beta": 1}, -20, -40, -5, 10 * (np.exp(15) - 15), -150),
        ({"beta": 1}, -120, np.nan, -5, np.exp(20) - 20, 1 - 115),
    ],
)
def test_by_default_no_stale_token_takes_over_the_gradient(settings, model, sampler, reference, loss, gradient):
    """One label, with the advantage −1. The KL adds `(reference − model) × ratio` to the descent."""
    objective = make_objective(ObjectiveConfig.model_validate({"type": "grpo"} | settings), True)
    batch = empty_batch((1, 2), objective.columns)
    batch.records.places[0, 0] = 0
    for field in ("record_ids", "completion_ids", "shares", "weights"):
        getattr(batch.records, field)[0, 0] = 1
    for name, column in batch.records.columns.items():
        column[0, 0] = {"advantages": -1, "logprobs": sampler, REFERENCE: reference}[name]

    total = jax.jit(jax.value_and_grad(lambda logprobs: objective.sums(logprobs, batch)["loss"][0].total))
    value, slope = total(np.array([[model, 0]], np.float32))

    assert (value, slope[0, 0]) == pytest.approx((loss, gradient), rel=1e-5)


def test_trls_delta_can_be_pasted():
    raw = {"output_dir": "unused", "model": {"path": "unused"}, "data": {"train": "unused", "seq_len": 8}}
    raw |= {"objective": {"type": "grpo"}, "per_device_train_batch_size": 1}
    pasted = ({"delta": 4}, {"train": {"delta": 4}}, {"delta": None}, {"objective": {"type": "grpo", "delta": None}})

    assert [load_config(raw | keys).objective.delta for keys in pasted] == [4, 4, None, None]


def test_a_runs_total_is_the_same_number_wherever_it_lies():
    values = np.random.default_rng(0).standard_normal(700).astype(np.float32)
    rows = np.stack([np.r_[values, np.full(323, np.nan)], np.r_[np.full(323, 1e6), values]]).astype(np.float32)

    totals = np.array(segment_totals(rows, segments_of([[700], [323, 700]], 1023)))

    assert len({*totals[0, :700], *totals[1, 323:]}) == 1 and not totals[0, 700:].any()
    assert totals[0, 0] == pytest.approx(values.sum(dtype=np.float64), abs=1e-5)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda labels: -labels.logprobs.sum(), "must return a jaxcp.Mean"),
        (lambda labels: {"kl": jaxcp.Mean(labels.logprobs)}, "must return a jaxcp.Mean"),
        (lambda labels: jaxcp.Mean(labels.logprobs.sum(-1)), "one for each label"),
        (lambda labels: jaxcp.Mean(labels.logprobs, over="tokens"), "labels, completions or records"),
        (lambda labels: jaxcp.Mean(labels["teacher"]), "objective.columns"),
        (lambda labels: jaxcp.Mean(labels.reference_logprobs), "objective.reference=true"),
        (lambda labels: jaxcp.Mean(labels.logprobs * labels["a"] / labels["a"].std()), "share a row"),
        (lambda labels: jaxcp.Mean(labels.logprobs.cumsum(-1)), "share a row"),
        (lambda labels: jaxcp.Mean(labels.logprobs * (labels["a"] - labels["a"].mean(0)[None])), "or a batch"),
        (lambda labels: jaxcp.Mean(labels.logprobs * (labels["a"] == 1).sum()), "share a row"),
        (lambda labels: jaxcp.Mean(labels.logprobs, completion=-1), "count from 0"),
    ],
)
def test_a_loss_that_cannot_keep_the_promise_is_refused(function, words):
    with pytest.raises(jaxcp.UserError, match=words):
        FunctionObjective(function, ("a",)).require_independent_of_packing()

"""Named eval sets, early stopping, and ending with the best model."""

import pytest
import transformers

import jaxcp
from jaxcp.export import export
from tests.support import TINY, load_reference_model, logged, reference_loss

# Training makes 2 follow 1. That suits the first set, and spoils the second.
SAME, OTHER = ({"input_ids": ids, "labels": ids} for ids in ([1, 2] * 8, [1, 3] * 4))


def trainer_for(folder, *overrides, callbacks=()):
    train = {"global_batch_size": 1, "max_steps": 6, "learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    train |= {"eval_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "load_best_model_at_end": True}
    config = {"output_dir": folder, "model": {"config": TINY}, "data": {"seq_len": 16}, "train": train}
    sets = {"same": [SAME], "other": [OTHER]}
    return jaxcp.Trainer(config, *overrides, train_dataset=[SAME], eval_dataset=sets, callbacks=callbacks)


def test_each_set_has_its_metrics_and_the_best_checkpoint_is_kept_and_becomes_the_model(tmp_path):
    trainer = trainer_for(tmp_path, "train.metric_for_best_model=same_loss", "train.greater_is_better=true")

    result = trainer.train()

    lines, model = logged(tmp_path, "eval_loss"), load_reference_model(result.model_dir)
    best = max(lines, key=lambda line: line["eval_same_loss"])
    assert best["step"] == result.metrics[-1]["best_step"] < 6 and result.eval_loss == best["eval_loss"]
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{best['step']}", "checkpoint-6"}
    for key, documents in (("eval_same_loss", [SAME]), ("eval_other_loss", [OTHER]), ("eval_loss", [SAME, OTHER])):
        assert reference_loss(model, documents).item() == pytest.approx(best[key], rel=1e-5)
    predictions = trainer.predict()
    assert predictions.metrics["eval_loss"] == pytest.approx(best["eval_loss"])
    assert [line["set"] for line in predictions] == ["same", "other"]
    exported = load_reference_model(export(tmp_path, tmp_path / "exported"))
    assert reference_loss(exported, [SAME]).item() == pytest.approx(best["eval_same_loss"], rel=1e-5)


def test_early_stopping_counts_on_through_a_continued_run(tmp_path):
    def run(folder, *overrides):
        worse = "train.metric_for_best_model=same_loss", "train.greater_is_better=true"
        return trainer_for(folder, *worse, *overrides, callbacks=[transformers.EarlyStoppingCallback(3)]).train()

    whole = run(tmp_path / "whole")
    run(tmp_path / "parts", "train.max_steps=2")
    continued = run(tmp_path / "parts")

    for result in (whole, continued):
        assert (result.metrics[-1]["step"], result.metrics[-1]["best_step"]) == (4, 1)
    assert continued.eval_loss == pytest.approx(whole.eval_loss)


def test_what_would_never_be_called_is_reported(tmp_path, capsys):
    class Listener(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs): ...

    class OwnLoss(jaxcp.Trainer):
        def compute_loss(self, model, inputs): ...

    trainer_for(tmp_path, "train.max_steps=1", callbacks=[Listener]).train()

    assert "Listener has on_pre_optimizer_step, which jaxcp never calls" in "".join(capsys.readouterr())
    with pytest.raises(jaxcp.UserError, match="OwnLoss has compute_loss"):
        OwnLoss({})

import pytest

from jaxcp.config.training import TrainConfig
from jaxcp.engine.optimizer import decays
from jaxcp.loop.schedule import Schedule
from tests.support import reference_libraries


def schedule(**options):
    return Schedule(TrainConfig(global_batch_size=1, **options), steps_per_epoch=7)


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize(("warmup", "in_steps"), [(0, 0), (3, 3), (0.1, 2), (40, 40)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("linear", None),
        ("cosine", None),
        ("cosine", {"num_cycles": 1.5}),
        ("constant", None),
        ("constant_with_warmup", None),
        ("cosine_with_min_lr", {"min_lr": 0.02}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3}),
        ("warmup_stable_decay", {"num_decay_steps": 5}),
        ("warmup_stable_decay", {"num_decay_steps": 5, "decay_type": "1-sqrt", "warmup_type": "cosine"}),
        (
            "warmup_stable_decay",
            {"num_decay_steps": 4, "num_stable_steps": 3, "min_lr_ratio": 0.2, "decay_type": "linear"},
        ),
        ("warmup_stable_decay", {"num_decay_steps": 5, "warmup_type": "1-sqrt"}),
    ],
)
def test_rates_are_those_of_transformers(kind, options, warmup, in_steps):
    torch, transformers = reference_libraries()
    ours = schedule(
        learning_rate=0.1,
        num_train_epochs=2.5,
        lr_scheduler_type=kind,
        lr_scheduler_kwargs=options,
        warmup_steps=warmup,
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    theirs = transformers.get_scheduler(kind, optimizer, in_steps, 18, options)

    assert ours.steps == 18
    for step in range(1, 19):
        assert ours.learning_rate(step) == pytest.approx(theirs.get_last_lr()[0], rel=1e-9, abs=1e-15)
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [15]),
        ({"eval_steps": 6, "eval_on_start": True}, [0, 6, 12, 15]),
        ({"eval_steps": 0.5}, [8, 15]),
        ({"eval_strategy": "epoch"}, [7, 14, 15]),
        ({"eval_strategy": "steps", "logging_steps": 5}, [5, 10, 15]),
    ],
)
def test_evaluation_runs_when_asked_and_at_the_end(options, steps):
    assert list(filter(schedule(max_steps=15, **options).evaluates_at, range(16))) == steps


def test_decay_goes_by_name():
    assert all(map(decays, ["lm_head.weight", "model.embed_tokens.weight", "backbone.norm_f.weight", "mixer.A_log"]))
    assert not any(map(decays, ["q_proj.bias", "model.norm.weight", "attn.q_norm.weight", "input_layernorm.weight"]))

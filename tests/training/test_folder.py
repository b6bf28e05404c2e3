import pytest

from jaxcp import UserError
from jaxcp.config.load import load_config
from jaxcp.training.folder import RunFolder
from tests.support import tiny_config


@pytest.fixture
def config(tmp_path):
    return lambda *overrides: load_config(tiny_config(tmp_path), overrides)


def leave_run(config, finished):
    folder = RunFolder(config)
    folder.begin(config)
    folder.metrics.write_text("{}\n")
    if finished:
        with folder.writing_model() as model:
            model.mkdir()
        folder.finish()
    return folder


def test_a_finished_run_is_replaced_only_when_asked_and_other_files_stay(config):
    old = leave_run(config(), finished=True)
    (old.path / "notes.txt").touch()

    with pytest.raises(UserError, match=r"finished run.*train\.overwrite_output_dir=true"):
        RunFolder(config())
    RunFolder(config("train.overwrite_output_dir=true")).begin(config())

    assert sorted(path.name for path in old.path.iterdir()) == ["config.yaml", "notes.txt", "run.json"]


def test_an_unfinished_run_may_start_again(config):
    leave_run(config(), finished=False)
    assert RunFolder(config()).held_unfinished_run


def test_files_that_no_run_wrote_are_not_replaced_unasked(config, tmp_path):
    (tmp_path / "config.yaml").touch()
    with pytest.raises(UserError, match=r"config\.yaml"):
        RunFolder(config(f"output_dir={tmp_path}"))


def test_a_run_never_replaces_the_model_that_it_reads(config):
    old = leave_run(config(), finished=True)
    with pytest.raises(UserError, match="would replace it"):
        RunFolder(config(f"model.path={old.model}", "train.overwrite_output_dir=true"))


def test_an_output_dir_under_a_file_is_refused(config, tmp_path):
    with pytest.raises(UserError, match=r"train\.jsonl is not a folder"):
        RunFolder(config(f"output_dir={tmp_path}/train.jsonl/run"))

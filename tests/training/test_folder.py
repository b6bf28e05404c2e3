import pytest

from jaxcp import UserError
from jaxcp.config.load import load_config
from jaxcp.training.folder import RunFolder
from tests.support import tiny_config


@pytest.fixture
def config(tmp_path):
    return lambda *overrides: load_config(tiny_config(tmp_path), overrides)


def leave_run(config):
    folder = RunFolder(config)
    with folder.writing(config, print), folder.writing_model() as model:
        folder.metrics.write_text("{}\n")
        model.mkdir()
    return folder


def test_a_finished_run_is_replaced_only_when_asked_and_other_files_stay(config):
    old = leave_run(config())
    (old.path / "notes.txt").touch()

    with pytest.raises(UserError, match=r"finished run.*train\.overwrite_output_dir=true"):
        RunFolder(config())
    with RunFolder(config("train.overwrite_output_dir=true")).writing(config(), print):
        assert {path.name for path in old.path.iterdir()} == {"config.yaml", "notes.txt", "run.json", "run.lock"}


def test_an_unfinished_run_may_start_again(config):
    with pytest.raises(KeyboardInterrupt), RunFolder(config()).writing(config(), print):
        raise KeyboardInterrupt
    warnings = []
    with RunFolder(config()).writing(config(), warnings.append):
        assert "unfinished run" in warnings[0]


def test_a_second_run_destroys_neither_a_live_run_nor_one_that_finished_meanwhile(config):
    late = RunFolder(config())
    with RunFolder(config()).writing(config(), print), pytest.raises(UserError, match="Another run"):
        late.writing(config(), print).__enter__()
    with pytest.raises(UserError, match="finished run"):
        late.writing(config(), print).__enter__()


def test_files_that_no_run_wrote_are_not_replaced_unasked(config, tmp_path):
    (tmp_path / "config.yaml").touch()
    with pytest.raises(UserError, match=r"config\.yaml"):
        RunFolder(config(f"output_dir={tmp_path}"))
    with pytest.raises(UserError, match="would replace it"):
        RunFolder(config(f"output_dir={tmp_path}", "train.overwrite_output_dir=true"), tmp_path / "config.yaml")


def test_a_run_never_replaces_the_model_that_it_reads(config):
    old = leave_run(config())
    with pytest.raises(UserError, match="would replace it"):
        RunFolder(config(f"model.path={old.model}", "train.overwrite_output_dir=true"))


def test_an_output_dir_under_a_file_is_refused(config, tmp_path):
    with pytest.raises(UserError, match=r"train\.jsonl is not a folder"):
        RunFolder(config(f"output_dir={tmp_path}/train.jsonl/run"))

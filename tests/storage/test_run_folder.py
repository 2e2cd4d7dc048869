import pytest

from wayfold import WayfoldError
from wayfold.settings import Settings
from wayfold.storage.files import whole_file
from wayfold.storage.run_folder import new_run, read_result


def job(out, *, value=1, overwrite=False, model="model", error=None):
    with new_run(out, "job", Settings(), overwrite=overwrite) as run:
        (run.path / model).touch()
        if error:
            raise error
        return run.finish({"value": value}, "report")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_used_folder_needs_the_flag(tmp_path):
    job(tmp_path)
    with pytest.raises(WayfoldError, match="--overwrite"):
        job(tmp_path, value=2)
    assert read_result(tmp_path)["value"] == 1


def test_overwriting_removes_only_what_a_run_wrote(tmp_path):
    job(tmp_path, model="old")
    (tmp_path / "notes.txt").touch()
    assert job(tmp_path, value=2, overwrite=True)["value"] == read_result(tmp_path)["value"] == 2
    assert {"old", "model", "notes.txt"} & set(contents(tmp_path)) == {"model", "notes.txt"}


@pytest.mark.parametrize("error", [WayfoldError("bad input"), KeyboardInterrupt()])
def test_a_failed_overwrite_loses_nothing(tmp_path, error):
    job(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(type(error)):
        job(tmp_path, value=2, overwrite=True, error=error)
    assert contents(tmp_path) == before


def test_bad_input_leaves_no_folder_in_the_way_of_the_next_try(tmp_path):
    with pytest.raises(WayfoldError, match="bad input"):
        job(tmp_path / "run", error=WayfoldError("bad input"))
    assert not (tmp_path / "run").exists()


def test_an_interrupted_write_leaves_no_file(tmp_path):
    def write_half():
        with whole_file(tmp_path / "model") as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert not contents(tmp_path)


@pytest.mark.parametrize(("text", "cause"), [('{"format": 2}', "Upgrade"), ("{", "damaged")])
def test_a_newer_or_damaged_result_is_explained(tmp_path, text, cause):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(WayfoldError, match=cause):
        read_result(tmp_path)

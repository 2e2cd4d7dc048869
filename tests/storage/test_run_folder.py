import json

import pytest

from wayfold import WayfoldError
from wayfold.settings import Settings
from wayfold.storage.files import whole_file
from wayfold.storage.run_folder import new_run, read_result


class Example(Settings):
    seed: int = 0


def fill(out, *, model="a.bin", overwrite=False, failure=None):
    with new_run(out, "example", Example(seed=3), overwrite=overwrite) as run:
        (run.path / model).write_text(model)
        run.log({"step": 1})
        if failure:
            raise failure
        return run.finish({"model": model}, "<p>report</p>")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_holds_its_settings_metrics_and_result(tmp_path):
    result = fill(tmp_path / "run")
    assert read_result(result) == result.figures
    assert Example.resolve(tmp_path / "run/config.toml", {}) == Example(seed=3)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text()) == {"step": 1}


def test_a_used_folder_needs_the_flag(tmp_path):
    fill(tmp_path)
    with pytest.raises(WayfoldError, match="--overwrite"):
        fill(tmp_path)


def test_overwriting_removes_the_old_run_and_nothing_else(tmp_path):
    fill(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    result = fill(tmp_path, model="b.bin", overwrite=True)
    assert set(contents(tmp_path)) == {*result["files"], "result.json", "notes.txt"}
    assert "a.bin" not in contents(tmp_path)


@pytest.mark.parametrize("failure", [WayfoldError, KeyboardInterrupt])
def test_a_failed_replacement_keeps_the_old_run(tmp_path, failure):
    fill(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(failure):
        fill(tmp_path, model="b.bin", overwrite=True, failure=failure)
    assert contents(tmp_path) == before


def test_bad_input_leaves_no_folder(tmp_path):
    with pytest.raises(WayfoldError):
        fill(tmp_path / "run", failure=WayfoldError)
    assert not (tmp_path / "run").exists()


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 99}')
    with pytest.raises(WayfoldError, match=r"format 99.*Upgrade"):
        read_result(tmp_path)


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    def interrupt():
        with whole_file(tmp_path / "model") as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "model").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        interrupt()
    assert contents(tmp_path) == {"model": b"old"}

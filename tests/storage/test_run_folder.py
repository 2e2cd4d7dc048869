import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from wayfold import WayfoldError
from wayfold.movement.options import FitOptions
from wayfold.storage.files import whole_file, write_whole
from wayfold.storage.run import RunResult
from wayfold.storage.run_contents import read_result
from wayfold.storage.run_folder import new_run

MODEL = "model.safetensors"
RUN = {"config.toml", "metrics.jsonl", MODEL, "report.html", "result.json"}
BAD_INPUT = WayfoldError("bad input")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def job(out, *, value=1, command="fit", model=MODEL, personal=False, during=None, **flags):
    """Write a run as the real jobs do. `during` is called once it has written its model."""
    with new_run(command, FitOptions(out=out, **flags)) as run:
        if personal:
            run.make_personal()
        if finished := run.begin(value, RunResult):
            return finished
        write_whole(run.path / model, f"model {value}")
        if during:
            during(run)
        return run.finish(RunResult(value=value), "report")


def raising(error):
    def fail(_):
        raise error

    return fail


def stopped(out, **options):
    """Leave an unfinished run with a checkpoint."""

    def stop(run):
        run.log({"chain": 0})
        run.checkpointer.save("chain0", 7)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job(out, during=stop, **options)


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


def contents(folder):
    return {
        str(path.relative_to(folder)): (mode(path), path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_used_folder_needs_the_flag(tmp_path):
    job(tmp_path)
    with pytest.raises(WayfoldError, match="`overwrite=True`"):
        job(tmp_path, value=2)
    assert read_result(tmp_path)["value"] == 1


def test_overwriting_removes_only_what_a_run_wrote(tmp_path):
    job(tmp_path, command="diff", model="changes.parquet")
    put(tmp_path, {"notes.txt": "mine"})
    assert job(tmp_path, value=2, overwrite=True)["value"] == read_result(tmp_path)["value"] == 2
    assert set(contents(tmp_path)) == {*RUN, "notes.txt"}


@pytest.mark.parametrize("flags", [["resume"], ["overwrite"], ["resume", "overwrite"]])
@pytest.mark.parametrize(
    "files",
    [
        {"result.json": '{"accuracy": 0.9}', "checkpoints/epoch9.pt": "weights"},
        {"result.json": '{"format": 1, "files": ["data.csv"]}', "data.csv": "1"},
        {"config.toml": "sweeps = 500", "metrics.jsonl": ""},
        {"config.toml": ""},
        {"metrics.jsonl": '{"loss": 1}\n'},
        {"report.html": "<p>Mine</p>"},
        {MODEL: "weights"},
    ],
)
def test_a_users_file_with_a_runs_name_is_refused_before_the_work(tmp_path, files, flags):
    put(tmp_path, files)
    before = contents(tmp_path)
    with pytest.raises(WayfoldError, match=r"not empty|does not recognise"):
        job(tmp_path, during=raising(AssertionError()), **dict.fromkeys(flags, True))
    assert contents(tmp_path) == before


def test_a_copy_of_a_runs_settings_does_not_make_a_run(tmp_path):
    job(tmp_path / "run")
    settings = (tmp_path / "run" / "config.toml").read_text()
    put(tmp_path / "mine", {"config.toml": settings, "metrics.jsonl": '{"loss": 1}\n'})
    with pytest.raises(WayfoldError, match=r"config\.toml, metrics\.jsonl"):
        job(tmp_path / "mine", overwrite=True, resume=True)


@pytest.mark.parametrize("earlier", [Path.mkdir, job, stopped])
@pytest.mark.parametrize("resume", [False, True])
def test_a_users_other_files_stay(tmp_path, earlier, resume):
    earlier(out := tmp_path / "run")
    names = "checkpoints/epoch9.pt", ".x.partial", ".x.1.partial", ".replacement/config.toml"
    put(out, dict.fromkeys([*names, "checkpoints/broken.safetensors"], "mine"))
    save_file({"weights": np.ones(2)}, out / "checkpoints" / "best.safetensors")
    if earlier is stopped:
        shutil.copy(out / "checkpoints/chain0.safetensors", out / "checkpoints/copy.safetensors")
    mine = {name: it for name, it in contents(out).items() if name not in RUN}
    mine.pop("checkpoints/chain0.safetensors", None)
    job(out, overwrite=True, resume=resume)
    assert {name: it for name, it in contents(out).items() if name not in RUN} == mine


@pytest.mark.parametrize("name", ["report.html", "result.json"])
def test_a_users_file_in_an_unfinished_run_is_not_replaced(tmp_path, name):
    stopped(tmp_path)
    put(tmp_path, {name: "{}"})
    before = contents(tmp_path)
    for flag in ("resume", "overwrite"):
        with pytest.raises(WayfoldError, match=name):
            job(tmp_path, **{flag: True})
    assert contents(tmp_path) == before


def test_a_file_dropped_in_during_a_job_is_not_the_runs(tmp_path):
    def drop(_):
        put(tmp_path, {"notes.txt": "mine", "patterns.parquet": "mine"})

    assert {*job(tmp_path, during=drop)["files"], "result.json"} == RUN
    job(tmp_path, command="diff", model="changes.parquet", overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == (tmp_path / "patterns.parquet").read_text()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_dropped_in_during_a_job_is_not_replaced(tmp_path, overwrite):
    put(tmp_path, {"notes.txt": "mine"} if overwrite else {})
    with pytest.raises(WayfoldError, match=r"report\.html"):
        job(tmp_path, overwrite=overwrite, during=lambda _: put(tmp_path, {"report.html": "mine"}))
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_result_cannot_claim_other_files(tmp_path):
    out = job(tmp_path / "run").path
    put(tmp_path, {"outside": "mine", "run/notes.txt": "mine"})
    result = read_result(out)
    result["files"] += ["../outside", str(tmp_path / "outside"), "notes.txt"]
    (out / "result.json").write_text(json.dumps(result))
    job(out, overwrite=True)
    assert (tmp_path / "outside").read_text() == (out / "notes.txt").read_text() == "mine"


def test_links_in_a_run_are_not_followed(tmp_path):
    stopped(other := tmp_path / "other")
    out = job(tmp_path / "run").path
    (out / "checkpoints").symlink_to(other / "checkpoints")
    (out / ".replacement").symlink_to(other)
    (tmp_path / "link").symlink_to(out)
    before = contents(other)
    assert job(tmp_path / "link", value=2, overwrite=True, resume=True)["value"] == 2
    (out / MODEL).unlink()
    (out / MODEL).symlink_to(other / MODEL)
    with pytest.raises(WayfoldError, match=MODEL):
        job(out, overwrite=True)
    assert contents(other) == before


def test_a_run_whose_settings_have_no_heading_is_recognised(tmp_path):
    for name in ("resume", "overwrite"):
        stopped(out := tmp_path / name)
        (out / "config.toml").write_text((out / "config.toml").read_text().partition("\n")[2])
        job(out, **{name: True})
        assert set(contents(out)) == RUN


@pytest.mark.parametrize("error", [BAD_INPUT, RuntimeError(), KeyboardInterrupt()])
@pytest.mark.parametrize("earlier", [None, job, stopped, "a stopped overwrite"])
def test_a_failed_job_changes_nothing(tmp_path, earlier, error):
    out = tmp_path / "new" / "parents" / "run"
    if callable(earlier):
        earlier(out)
    elif earlier:
        job(out)
        stopped(out, overwrite=True)
    before = contents(tmp_path)
    with pytest.raises(type(error)):
        job(out, value=2, overwrite=True, personal=True, during=raising(error))
    assert contents(tmp_path) == before


def test_the_latest_of_several_stopped_overwrites_is_resumed(tmp_path):
    job(tmp_path)
    for value in (2, 3):
        stopped(tmp_path, value=value, overwrite=True)
    assert job(tmp_path, value=3, resume=True)["value"] == 3
    assert set(contents(tmp_path)) == RUN


@pytest.mark.parametrize("moves", range(5))
def test_a_power_cut_in_the_final_move_is_made_good(tmp_path, moves):
    out = job(tmp_path / "run", command="diff", model="changes.parquet").path
    if not (child := os.fork()):
        replace, left = Path.replace, iter(range(moves))

        def replace_until_the_cut(self, target):
            if target.parent == out and next(left, None) is None:
                os._exit(0)
            replace(self, target)

        Path.replace = replace_until_the_cut
        try:
            job(out, value=2, overwrite=True)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert job(out, value=2, resume=True, during=raising(AssertionError()))["value"] == 2
    assert set(contents(out)) == RUN


def test_a_second_job_is_refused(tmp_path):
    with pytest.raises(WayfoldError, match="Another job"):
        job(tmp_path, during=lambda _: job(tmp_path, overwrite=True))


def test_overwriting_keeps_each_files_mode(tmp_path):
    job(tmp_path)
    (tmp_path / MODEL).chmod(0o600)
    (tmp_path / "report.html").chmod(0o664)
    before = {name: mode(tmp_path / name) for name in RUN}
    job(tmp_path, value=2, overwrite=True)
    assert {name: mode(tmp_path / name) for name in RUN} == before


@pytest.mark.parametrize(
    ("earlier", "flags"),
    [(None, {}), (job, {"overwrite": True}), (job, {"resume": True}), (stopped, {"resume": True})],
)
def test_a_personal_run_is_its_owners_alone(tmp_path, earlier, flags):
    out = tmp_path / "run"
    if earlier:
        earlier(out)
    job(out, personal=True, **flags)
    assert (mode(out), {mode(out / name) for name in RUN}) == (0o700, {0o600})


@pytest.mark.parametrize("mine", [{}, {"notes.txt": "mine"}])
def test_a_personal_run_leaves_the_users_folder_open(tmp_path, mine):
    (out := tmp_path / "shared").mkdir()
    put(out, mine)
    seen = []
    job(out, personal=True, overwrite=True, during=lambda run: seen.append(mode(run.path / MODEL)))
    assert {*seen, *(mode(out / name) for name in RUN)} == {0o600}
    assert (mode(out), [mode(out / name) for name in mine]) == (0o755, [0o644] * len(mine))


def test_a_refused_resume_changes_no_mode(tmp_path):
    job(tmp_path / "run")
    before = contents(tmp_path)
    with pytest.raises(WayfoldError, match="data has changed"):
        job(tmp_path / "run", value=2, personal=True, resume=True)
    assert contents(tmp_path) == before


def test_checkpoints_are_their_owners_alone(tmp_path):
    stopped(tmp_path)
    folder = tmp_path / "checkpoints"
    assert (mode(folder), mode(folder / "chain0.safetensors")) == (0o700, 0o600)


@pytest.mark.parametrize(
    ("before", "personal", "after"),
    [(0o600, False, 0o600), (0o664, False, 0o664), (0o644, True, 0o600), (0o400, True, 0o400)],
)
def test_a_rewritten_file_keeps_its_mode_and_its_links(tmp_path, before, personal, after):
    (tmp_path / "table").touch()
    (tmp_path / "table").chmod(before)
    (tmp_path / "link").symlink_to("table")
    with whole_file(tmp_path / "link", personal=personal) as scratch:
        assert mode(scratch) == 0o600
        scratch.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert contents(tmp_path)["table"] == (after, b"new")


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(WayfoldError, match="not an ordinary file"):
        write_whole(tmp_path / "pipe", "text")


def test_an_interrupted_write_leaves_no_file_and_no_folder(tmp_path):
    def write_half():
        with whole_file(tmp_path / "new" / "parents" / ("long" * 63)) as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 2}', "Upgrade"),
        ("{", "damaged"),
        ("[1]", "damaged"),
        ('{"format": "csv"}', "not wayfold's"),
        ('{"format": 1, "command": "train"}', "damaged"),
        ('{"format": 1, "files": []}', "damaged"),
        ('{"format": 1, "command": "train", "files": [[]]}', "damaged"),
    ],
)
def test_a_newer_or_damaged_result_is_explained(tmp_path, text, cause):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(WayfoldError, match=cause):
        read_result(tmp_path)


def test_a_finished_run_with_an_earlier_kind_of_digest_is_left_as_it_is(tmp_path, caplog):
    stored = job(tmp_path / "run").to_dict() | {"digest": "0" * 64}
    (tmp_path / "run" / "result.json").write_text(json.dumps(stored))
    assert job(tmp_path / "run", resume=True).to_dict() == stored
    assert "its input cannot be compared" in caplog.text

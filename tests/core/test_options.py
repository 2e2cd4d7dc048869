import pytest

from wayfold import WayfoldError
from wayfold.rewards.options import TrainOptions


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_flags_win_over_the_file_and_the_file_over_defaults(tmp_path, encoding):
    file = tmp_path / "settings.toml"
    file.write_text('seed = 1\r\ntrainer = "em"\r\n[learner]\r\nmargin = 2\r\n', encoding)
    settings = TrainOptions.resolve(file, {"out": "run", "seed": 0, "trainer": None})
    assert (settings.seed, settings.trainer) == (0, "em")
    assert (settings.learner.margin, settings.learner.dimension) == (2, 16)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "[learner]\ndimenson = 4",
            "Unknown setting learner.dimenson. Did you mean learner.dimension",
        ),
        ("[dqn]\ngamma = 1.5", "dqn.gamma cannot be 1.5"),
        ("[dqn]\ngamma = 0,9", "not TOML.*line 2"),
    ],
)
def test_mistakes_are_explained(tmp_path, text, cause):
    (tmp_path / "settings.toml").write_text(text)
    with pytest.raises(WayfoldError, match=cause):
        TrainOptions.resolve(tmp_path / "settings.toml", {"out": "run"})

import inspect
from typing import Annotated

import pytest
from pydantic import Field

from wayfold import WayfoldError
from wayfold.core.options import Argument, ConfigOptions, Flag, command, spell_as_flags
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


@pytest.mark.parametrize(
    ("in_python", "as_flags"),
    [
        ("Choose another `out=`.", "Choose another --out."),
        ("`min_tracks=1` or `overwrite=True`", "--min-tracks 1 or --overwrite"),
        ("`policy='dqn'`, not `fit`", "--policy dqn, not `fit`"),
        ("`window=(179.9, -17, -179.9, -16)`", "--window 179.9 -17 -179.9 -16"),
    ],
)
def test_options_in_a_message_are_spelt_as_flags(in_python, as_flags):
    assert spell_as_flags(in_python) == as_flags


def test_one_declaration_gives_the_signature_the_docstring_and_the_file():
    class GreetOptions(ConfigOptions):
        names: Annotated[list[str], Argument("NAME...", variadic=True)] = Field([])
        times: Annotated[int, Flag()] = Field(2, description="How often.")
        mark: str = "."

    @command(GreetOptions)
    def greet(options):
        """Greet."""
        return "".join(options.names) * options.times + options.mark

    assert str(inspect.signature(greet)) == "(*names, config=None, times=None)"
    assert "times\n    How often. Default: 2." in greet.__doc__
    assert greet("a", "b", times=None) == "abab."
    assert greet(config={"names": ["c"], "times": 5, "mark": "!"}, times=1) == "c!"
    with pytest.raises(WayfoldError, match="Did you mean times"):
        greet("a", time=1)


def test_a_config_file_cannot_overwrite_a_run():
    with pytest.raises(WayfoldError, match="`overwrite=` cannot be set in a config file"):
        TrainOptions.resolve({"overwrite": True}, {"out": "run"})

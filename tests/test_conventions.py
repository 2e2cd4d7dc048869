"""The rules of docs/architecture.md that no linter checks, and the docstrings' examples."""

import ast
import doctest
import inspect
import re
from collections import Counter

import pytest

import wayfold
from wayfold.envs import artificial, carts, city, clinic, store

PUBLIC = [
    *(getattr(wayfold, name) for name in wayfold.__all__),
    *(store.simulate_store, carts.simulate_carts, carts.store_zones, artificial.ArtificialModel),
    *(city.city_stays, city.simulate_city, clinic.simulate_clinic),
]


@pytest.fixture(scope="module")
def sources(repository):
    listed = re.findall(r"^include (\S+\.py)$", (repository / "MANIFEST.in").read_text(), re.M)
    return {name: (repository / name).read_text() for name in listed}


def test_no_class_name_stands_twice(sources):
    nodes = (node for text in sources.values() for node in ast.walk(ast.parse(text)))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_flag_is_spelt_outside_the_cli(sources):
    flags = {name: re.findall(r"(?<![-\w])--[a-z{][-\w]*", text) for name, text in sources.items()}
    assert {name.split("/")[0] for name, found in flags.items() if found} == {"cli"}


def callables_of(public):
    if not inspect.isclass(public):
        return [public]
    members = inspect.getmembers(public, lambda it: inspect.isfunction(it) or inspect.ismethod(it))
    own = [member for name, member in members if name in vars(public) and name[0] != "_"]
    return [member for member in own if not hasattr(public.__base__, member.__name__)]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_a_public_name_explains_its_arguments(public):
    for function in callables_of(public):
        for name in inspect.signature(function).parameters.keys() - {"self"}:
            assert re.search(rf"^[\w*, ]*\b{name}\b", inspect.getdoc(function), re.M), (
                function,
                name,
            )


def as_case(public):
    is_slow = public.__name__ in ("DestinationModel", "compare")
    return pytest.param(public, id=public.__name__, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("public", [*map(as_case, PUBLIC)])
def test_a_public_name_has_an_example_that_runs(public, local_ray, tmp_path, monkeypatch):
    examples = doctest.DocTestFinder().find(public, module=False, globs={"wayfold": wayfold})
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for number, example in enumerate(examples):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        runner.run(example)
    assert runner.tries
    assert not runner.failures

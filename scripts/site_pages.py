"""MkDocs hooks that add the pages which are not in docs/: the README, the changelog, the examples
that the manual links to, and the reference, which is made from the options and the docstrings.
"""

import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import griffe
import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import wayfold
from wayfold.cli.commands import app

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {"commands.md": "\n".join(_commands()), "python.md": "\n".join(_python())}
    for page, name in ("index.md", "README.md"), ("changelog.md", "CHANGELOG.md"):
        text = (ROOT / name).read_text().replace("](CHANGELOG.md", "](changelog.md")
        pages[page] = text.replace("](docs/", "](")
    for path in [*ROOT.glob("examples/*.*"), ROOT / "cluster.yaml", ROOT / "LICENSE"]:
        pages[path.relative_to(ROOT).as_posix()] = path.read_text()
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../", "](")


def _commands() -> Iterator[str]:
    yield "# Commands\n\nEach prints its results on stdout, and its progress on stderr.\n"
    program: Any = typer.main.get_command(app)
    for name, command in program.commands.items():
        yield f"## wayfold {name}\n\n{command.help}\n"
        names = ("`, `".join(parameter.opts) for parameter in command.params)
        yield _table("Argument", zip(names, (it.help for it in command.params), strict=True))


def _python() -> Iterator[str]:
    yield "# Python\n\nEvery name here is in the package `wayfold`.\n"
    for name in wayfold.__all__:
        yield from _entry("##", name, found := getattr(wayfold, name))
        for member, value in vars(found).items() if inspect.isclass(found) else ():
            if not member.startswith("_") and inspect.isroutine(value) and value.__doc__:
                yield from _entry("###", f"{name}.{member}", getattr(found, member))


def _entry(heading: str, name: str, value: Any) -> Iterator[str]:
    yield f"{heading} {name}\n"
    for section in griffe.Docstring(inspect.getdoc(value) or "").parse("numpy", warnings=False):
        match section.kind.value:
            case "text":
                yield section.value + "\n"
            case "parameters" | "attributes" as kind:
                rows = ((item.name, item.description) for item in section.value)
                yield _table(kind.removesuffix("s").capitalize(), rows)
            case "returns" | "raises" as kind:
                for item in section.value:
                    what = item.annotation or item.name
                    yield f"**{kind.capitalize()}** `{what}`. {item.description}\n"
            case "examples":
                for kind, text in section.value:
                    yield f"```python\n{text}\n```\n" if kind.value == "examples" else text + "\n"


def _table(title: str, rows: Iterable[tuple[str, str | None]]) -> str:
    lines = (f"| `{name}` | {' '.join((text or '').split())} |" for name, text in rows)
    return "\n".join([f"| {title} | Meaning |", "|---|---|", *lines, ""])

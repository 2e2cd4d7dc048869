import ast
import re

import typer

from wayfold.cli.commands import app
from wayfold.rewards.options import CompareOptions, SweepOptions, TrainOptions


def test_the_manual_lists_every_setting_with_its_default(repository):
    pages = "rewards.md", "policies.md", "sweeps.md", "cluster.md"
    manual = "".join((repository / "docs" / page).read_text() for page in pages)
    fields = SweepOptions.file_fields() | CompareOptions.file_fields() | TrainOptions.file_fields()
    for name, field in fields.items():
        default = f"{field.default:,} " if type(field.default) in (int, float) else ""
        default = f"{field.default} ".lower() if isinstance(field.default, bool) else default
        table, _, key = name.rpartition(".")
        if table in (algorithms := ["dqn", "sac", "ppo"]):
            cells = re.findall(rf"^\| `{key}` \|(.*)", manual, re.M)[0].split("|")
            assert cells[algorithms.index(table)] == f" {default}"
        else:
            assert f"`--{name.replace('_', '-')}" in manual or f"| `{name}` | {default}|" in manual


def test_links_lead_somewhere(repository):
    for page in [repository / "README.md", *repository.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_every_snippet_parses(repository, snippets):
    commands, parsed = typer.main.get_command(app).commands, set()
    for page in [repository / "README.md", *repository.glob("docs/*.md")]:
        for snippet in snippets(page):
            if isinstance(snippet, str):
                ast.parse(snippet)
            elif "wayfold" in snippet:
                name, *words = snippet[snippet.index("wayfold") + 1 :]
                commands[name].make_context(name, words)
                parsed.add(name)
    assert parsed == commands.keys()

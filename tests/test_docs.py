import re

from wayfold.jobs.compare import CompareSettings


def test_the_manual_lists_every_setting_with_its_default(repository):
    manual = (repository / "docs" / "rewards.md").read_text()
    for name, field in CompareSettings.fields().items():
        default = f"{field.default:,} " if isinstance(field.default, int | float) else ""
        assert f"`--{name}" in manual or f"| `{name}` | {default}|" in manual


def test_links_lead_somewhere(repository):
    for page in [repository / "README.md", *repository.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)

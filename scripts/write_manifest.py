"""Lists wayfold's files, as git knows them, for setuptools and for `ray up`: `make manifest`.

Ray takes rules that include a file only from the cluster's own YAML, so each of those has a copy.
"""

import subprocess
import textwrap
from pathlib import Path, PurePosixPath

HEADING = "# `make manifest` writes the rest of this file.\n"
FOR_INSTALLING = "LICENSE MANIFEST.in README.md constraints.txt pyproject.toml setup.py"


def package_files() -> list[str]:
    tracked = subprocess.check_output(["git", "ls-files"], text=True).splitlines()
    return [
        file
        for file in tracked
        if f"{file.partition('/')[0]}/__init__.py" in tracked
        or ("/" not in file and file.endswith((".py", ".typed")) and file != "setup.py")
    ]


def rsync_rules(files: list[str]) -> str:
    """One paragraph for each folder."""
    folders: dict[PurePosixPath, list[str]] = {}
    for file in map(PurePosixPath("/").joinpath, files):
        folders.setdefault(file.parent, [f"{file.parent}/"] if file.parent.name else [])
        folders[file.parent].append(str(file))
    # The underscore keeps a rule on one line.
    paragraphs = (" ".join(f"+_{path}," for path in paths) for paths in folders.values())
    lines = (line for text in paragraphs for line in textwrap.wrap(text, 98))
    return "".join(f"  {line}\n" for line in lines).replace("+_/", "+ /")


def rewrite(path: str, text: str) -> None:
    Path(path).write_text(Path(path).read_text().partition(HEADING)[0] + HEADING + text)


if __name__ == "__main__":
    files = package_files()
    rewrite("MANIFEST.in", "".join(f"include {file}\n" for file in [FOR_INSTALLING, *files]))
    for cluster in "cluster.yaml", "examples/cloud.yaml":
        rewrite(cluster, f"rsync_exclude: [\n{rsync_rules([*FOR_INSTALLING.split(), *files])}]\n")

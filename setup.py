"""Builds the files that MANIFEST.in lists, and no others. pyproject.toml has the rest.

The repository root is the package, so setuptools by itself would take in any module that a user
has left in the checkout.
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import setup
from setuptools.command.build_py import build_py

FILES = re.findall(r"^include (\S+)$", Path("MANIFEST.in").read_text(), re.MULTILINE)
MODULES = [
    (".".join(["wayfold", *Path(file).parent.parts]), Path(file).stem, file)
    for file in FILES
    if file.endswith(".py")
]


class BuildListedModules(build_py):
    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        return [module for module in MODULES if module[0] == package]


# A wheel takes in all that the build folder holds, so that folder must start empty.
with TemporaryDirectory() as build_folder:
    setup(
        package_dir={"wayfold": "."},
        packages=sorted({package for package, _, _ in MODULES}),
        package_data={"wayfold": [file for file in FILES if not file.endswith(".py")]},
        include_package_data=False,
        cmdclass={"build_py": BuildListedModules},
        options={"build": {"build_base": build_folder}},
    )

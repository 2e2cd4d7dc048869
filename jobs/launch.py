"""Starting a job's Ray, with a warning of the two traps in `ray job submit --working-dir`."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

from ..distributed.cluster import Cluster, has_working_dir
from ..distributed.runtime import ray_running
from ..distributed.settings import ClusterSettings
from ..progress import log
from ..storage.run_folder import RunFolder


@contextmanager
def launched(
    address: str | None, settings: ClusterSettings, run: RunFolder, imports: Iterable[str] = ()
) -> Iterator[Cluster]:
    """Ray's start is mostly waiting, so the modules that the job `imports` load meanwhile."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as importer:
            importer.map(import_module, imports)
            cluster = stack.enter_context(ray_running(address, settings))
        if has_working_dir() and run.path.resolve().is_relative_to(Path.cwd()):
            log.warning(
                f"{run.path.resolve()} lies in Ray's copy of --working-dir, which Ray may delete "
                "once the job ends. An absolute --out outlasts it."
            )
        yield cluster


def warn_of_uploads(experts: Iterable[object]) -> None:
    placed = [one for one in experts if isinstance(one, str) and "@" in one]
    for expert in placed if has_working_dir() else ():
        module = Path(*expert.partition(":")[0].split("."))
        if (module / "__init__.py").exists() or module.with_suffix(".py").exists():
            log.warning(
                f"The module of {expert} was uploaded with --working-dir, so every node can read "
                "it. To keep it private, list it in a .rayignore file in that folder."
            )

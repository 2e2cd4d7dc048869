"""Starting a job's Ray, and checking what `ray job submit --working-dir` means for the job."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

from ..core.errors import WayfoldError
from ..core.options import ClusterOptions
from ..core.progress import log
from ..storage.run import RunFolder
from .cluster import Cluster, has_working_dir
from .runtime import ray_running


@contextmanager
def launched(
    address: str | None, settings: ClusterOptions, run: RunFolder, imports: Iterable[str] = ()
) -> Iterator[Cluster]:
    """Ray's start is mostly waiting, so the modules that the job `imports` load meanwhile."""
    if "runtime_resources/working_dir_files/" in run.path.resolve().as_posix():
        raise WayfoldError(
            f"{run.path} lies in Ray's copy of --working-dir, which Ray may delete once the job "
            f"ends. Give an absolute `out=`, such as {Path.home() / 'runs' / run.path.name}."
        )
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as importer:
            importer.map(import_module, imports)
            cluster = stack.enter_context(ray_running(address, settings))
        yield cluster


def warn_of_uploads(experts: Iterable[object]) -> None:
    """Ray uploads the folder before any of wayfold runs, so the upload cannot be prevented."""
    placed = [one for one in experts if isinstance(one, str) and "@" in one]
    for expert in placed if has_working_dir() else ():
        module = Path(*expert.partition(":")[0].split("."))
        if (module / "__init__.py").exists() or module.with_suffix(".py").exists():
            log.warning(
                f"The module of {expert} was uploaded with --working-dir, so every node can read "
                "it. To keep it private, move it out of that folder."
            )

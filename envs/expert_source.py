"""From the user's `module:name` to an expert, in the one process that may import it."""

from importlib import import_module

from ..algorithms.experts.expert import Expert
from ..errors import WayfoldError, blaming_expert, public_type
from .fingerprint import fingerprint
from .source import search_current_folder


def find_expert(expert: Expert | str) -> Expert:
    if isinstance(expert, Expert):
        return expert
    module_name, _, attribute = expert.partition(":")
    search_current_folder()
    with blaming_expert("Importing it", "Its module must be installed or in the current folder."):
        module = import_module(module_name)
        found = getattr(module, attribute, None)
    if not isinstance(found, Expert):
        cause = "does not exist" if found is None else f"is a {public_type(found)}"
        raise WayfoldError(
            f"{attribute} in {module_name} {cause}. Define it as "
            f"`{attribute} = wayfold.Expert.from_task(judge)`, or with `from_reward`."
        )
    return found


def expert_fingerprint(expert: Expert | str) -> str:
    """A named expert must have been imported, by `find_expert`."""
    if isinstance(expert, str):
        return fingerprint(None, [expert.partition(":")[0]])
    return fingerprint(expert, [getattr(expert.function, "__module__", None) or ""])

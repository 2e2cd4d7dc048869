"""From the user's `module:name` to an expert, in the one process that may import it."""

from importlib import import_module

from ..algorithms.experts.expert import Expert
from ..errors import WayfoldError, blaming
from .source import search_current_folder


def find_expert(expert: Expert | str) -> Expert:
    if isinstance(expert, Expert):
        return expert
    module_name, _, attribute = expert.partition(":")
    search_current_folder()
    with blaming("Importing it", "Its module must be installed or in the current folder."):
        module = import_module(module_name)
    found = getattr(module, attribute, None)
    if not isinstance(found, Expert):
        cause = "does not exist" if found is None else f"is a {type(found).__name__}"
        raise WayfoldError(
            f"{attribute} in {module_name} {cause}. Define it as "
            f"`{attribute} = wayfold.Expert.from_task(judge)`, or with `from_reward`."
        )
    return found

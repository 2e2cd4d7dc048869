"""The exception for mistakes that the user can mend."""


class WayfoldError(ValueError):
    """Bad input. The message names the cause and the remedy, and the command exits with 2."""

"""Reading fixes from files and data frames."""

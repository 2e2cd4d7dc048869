"""From the tables that the readers open to fixes in order of track and time. Start at `load`."""

"""From the table that a reader opens to fixes in order of track and time."""

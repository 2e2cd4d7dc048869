"""One file per command: its settings, its steps in order, its run folder."""

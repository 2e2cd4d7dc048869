"""The command line: flags made from the option classes, progress, and error messages."""

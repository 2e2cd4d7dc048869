"""The commands for movement data, one file each, and the models that they give."""

"""The stages that clean fixes and cut them into visits. `stage.py` has their interface."""

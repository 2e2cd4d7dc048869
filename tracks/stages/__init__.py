"""The stages that clean fixes and cut them into visits."""

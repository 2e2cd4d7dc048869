"""Gymnasium environments with example experts, wrappers, and simulators of movement data.

Importing wayfold registers the environments. Their modules are imported only when one is made.
"""

from gymnasium import register

REFERENCE_GRID = "wayfold/Grid-v0"
_GRID, _OFFICE = "wayfold.envs.grid:ReferenceGrid", "wayfold.envs.office:Office"

register(REFERENCE_GRID, _GRID, max_episode_steps=100)
register("wayfold/SparseGrid-v0", _GRID, max_episode_steps=100, kwargs={"reward": "sparse"})
register("wayfold/Workshop-v0", "wayfold.envs.grid:Workshop", max_episode_steps=200)
register("wayfold/Courier-v0", "wayfold.envs.grid:Courier", max_episode_steps=150)
register("wayfold/Arena-v0", "wayfold.envs.arena:Arena", max_episode_steps=150)
register("wayfold/PixelGrid-v0", "wayfold.envs.pixel_grid:PixelGrid", max_episode_steps=100)
register("wayfold/PointMass-v0", "wayfold.envs.point_mass:PointMass", max_episode_steps=100)
for _task in range(5):
    _name = f"wayfold/Office{_task or ''}-v0"
    register(_name, _OFFICE, max_episode_steps=1_000, kwargs={"task": _task})

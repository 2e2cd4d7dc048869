"""Write a simulated store's export: python examples/simulate_carts.py FOLDER [CARTS]

Six daily files of tags on carts and staff, the zones of two floors, and a plan of the ground floor.
The display moves from aisle 8a to aisle 10b before the fourth day.
"""

import sys
from itertools import chain
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

from wayfold.envs.carts import simulate_carts, store_zones

WEST, SOUTH, EAST, NORTH = 0, -8, 60, 40
PIXELS = 20  # a metre


def draw_plan(path):
    plan = Image.new("RGB", ((EAST - WEST) * PIXELS, (NORTH - SOUTH) * PIXELS), "white")

    def box(west, south, east, north, **style):
        corners = west - WEST, NORTH - north, east - WEST, NORTH - south
        ImageDraw.Draw(plan).rectangle([PIXELS * it for it in corners], **style)

    box(0, 0, 60, 40, outline="black", width=6)
    for x in range(5, 60, 5):
        box(x - 0.7, 5, x + 0.7, 16.5, fill="dimgray")
        box(x - 0.7, 20.5, x + 0.7, 36, fill="dimgray")
    for x in (45, 50, 55):
        box(x - 1.2, -2, x, 1, fill="black")
    plan.save(path)


folder, carts = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 10
folder.mkdir(parents=True, exist_ok=True)
store = {"carts": carts, "staff": 1, "floors": 2}
days = chain(
    simulate_carts(3, first_day="2024-03-04", **store),
    simulate_carts(3, first_day="2024-03-07", display=(47.5, 27), seed=1, **store),
)
for day, fixes in enumerate(days, start=4):
    pq.write_table(fixes.drop_columns("true_trip"), folder / f"2024-03-{day:02}.parquet")
pyarrow.csv.write_csv(store_zones(floors=2), folder / "zones.csv")
draw_plan(folder / "plan.png")

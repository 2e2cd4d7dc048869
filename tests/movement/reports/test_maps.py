import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Normalize
from PIL import Image

import wayfold
from wayfold.movement.options import DrawingOptions
from wayfold.movement.reports.maps import CellMap, read_floor_plans
from wayfold.tracks.visit_files import read_visits


def test_each_floors_plan_lies_where_its_bounds_say(tmp_path):
    plan = Image.new("RGB", (40, 20), "blue")
    plan.paste("red", (0, 0, 20, 10))  # the north-west quarter
    plan.save(tmp_path / "plan.png")
    track = pd.DataFrame({"time": np.arange(30), "x": np.arange(30), "y": 1})
    spec, cells = read_visits(wayfold.summarise(track, cell=5)).spec, ["x0y0@0", "x0y0@1"]
    drawing = DrawingOptions(floor_plan=f"1={tmp_path}/plan.png", plan_bounds=(0, 0, 80, 40))
    cell_map = CellMap.of(cells, np.ones(2), spec, read_floor_plans(drawing, spec, cells))
    figure, panels, _ = cell_map.heat_map(np.ones(2), Normalize(0, 1))
    (canvas := FigureCanvasAgg(figure)).draw()

    def colour(floor, x, y):
        column, row = panels[floor].transData.transform((x / 5, y / 5)).astype(int)
        return np.asarray(canvas.buffer_rgba())[-row, column, :3].tolist()

    assert colour("1", 37, 23) == [255, 0, 0]
    assert colour("1", 43, 23) == colour("1", 37, 17) == [0, 0, 255]
    assert colour("0", 37, 23) == [255, 255, 255]

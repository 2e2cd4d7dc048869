"""Each layout of a file must give the visits of the same tracks in a plain table."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely
from pyproj import CRS, Transformer

import wayfold
from wayfold import WayfoldError
from wayfold.tracks.ingest.pixels import homography_matrix

FRAME, ID = np.divmod(np.arange(90), 3)
WALKS = pd.DataFrame({"frame": FRAME, "id": ID + 1, "x": 8.5 * FRAME + 21, "y": 100.25 * ID + 190})
VIDEO = {"cell": 100, "frame_rate": 5}
TIMES = pd.Timestamp("2024-05-16 23:58") + pd.to_timedelta(10 * FRAME, "s")
GPS = pd.DataFrame({"id": ID, "time": TIMES, "lon": 11.5 + ID / 256, "lat": 48 + FRAME / 4096})
MATRIX = np.array([[0.05, 0.01, -2], [0, -0.06, 30], [0.0001, 0.001, 1]])


def visits(*tracks, **options):
    table = wayfold.summarise(*tracks, **options, features="paper")
    return table.select(["track_id", "cell"]).to_pydict(), table["log_dwell"].to_numpy().round(
        3
    ).tolist()


def to_metres(x, y):
    east, north, scale = MATRIX @ [x, y, np.ones(len(x))]
    return {"x": east / scale, "y": north / scale}


@pytest.fixture(scope="module")
def walks():
    return visits(WALKS, **VIDEO)


@pytest.fixture(scope="module")
def gps():
    return visits(GPS, cell=200)


@pytest.mark.parametrize(
    "saving",
    [
        {"sep": "\t"},
        {"sep": ",", "lineterminator": "\r\n"},
        {"sep": ";", "decimal": ","},
        {"sep": " ", "decimal": ",", "lineterminator": "\r"},
    ],
)
def test_columns_by_number(walks, tmp_path, saving):
    WALKS.astype(float).to_csv(path := tmp_path / "a.txt", header=False, index=False, **saving)
    assert visits(path, x_column=3, unit="px", **VIDEO) == walks
    WALKS.iloc[:, ::-1].to_csv(path, header=False, index=False, **saving)
    assert visits(path, y_column=1, x_column=2, id_column=3, time_column=4, **VIDEO) == walks


def test_a_file_with_no_header_says_what_it_needs(tmp_path):
    WALKS.to_csv(path := tmp_path / "a.csv", header=False, index=False)
    with pytest.raises(
        WayfoldError, match=r"no header, and begins with 0, 1, 21.0.*`x_column='3'`"
    ):
        visits(path, cell=100)
    with pytest.raises(WayfoldError, match="column 1 could count frames or seconds"):
        visits(path, cell=100, x_column=3)
    with pytest.raises(WayfoldError, match="has columns 1 to 4"):
        visits(path, cell=100, x_column=5)


def test_boxes_stand_on_their_feet(walks, tmp_path):
    height = 90 + FRAME
    boxes = WALKS.assign(x=WALKS.x - 20, y=WALKS.y - height, w=40, h=height, c=1, u=-1, v=-1, z=-1)
    boxes.to_csv(path := tmp_path / "mot.txt", header=False, index=False)
    assert visits(path, unit="px", **VIDEO) == walks
    boxes.to_csv(tmp_path / "tabs.txt", sep="\t", header=False, index=False)
    assert visits(tmp_path / "tabs.txt", unit="px", **VIDEO) == walks
    assert visits(boxes, unit="px", box="corner", **VIDEO) == walks
    corners = boxes[["frame", "id"]].assign(X1=boxes.x, Y1=boxes.y, X2=boxes.x + 40, Y2=WALKS.y)
    assert visits(corners, unit="px", **VIDEO) == walks
    for source in path, corners:
        with pytest.raises(WayfoldError, match=r"`unit='px'`.*`homography=FILE`"):
            visits(source, **VIDEO)


def test_a_homography_gives_metres(tmp_path):
    options = {"cell": 3, "frame_rate": 5}
    expected = visits(WALKS.assign(**to_metres(WALKS.x, WALKS.y)), **options)
    assert visits(WALKS, homography=MATRIX, **options) == expected
    u, v = [0, 640, 640, 0], [0, 0, 480, 480]
    points = pd.DataFrame(to_metres(u, v)).assign(pixel_x=u, pixel_y=v)
    points.iloc[:, [1, 0, 3, 2]].to_csv(
        path := tmp_path / "points.csv", sep=";", decimal=",", index=False
    )
    assert visits(WALKS, homography=path, **options) == expected
    with pytest.raises(WayfoldError, match="fit no flat floor"):
        homography_matrix([[0, 0, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1], [0, 1, 1, 1]])


def test_geometries_and_pairs(gps, tmp_path):
    keys, points = GPS[["id", "time"]], shapely.points(GPS.lon, GPS.lat)
    pair = GPS.lat.astype(str) + ", " + GPS.lon.astype(str)
    keys.assign(Geom=shapely.to_wkt(points, -1)).to_csv(tmp_path / "a.csv", sep=";", index=False)
    assert visits(tmp_path / "a.csv", cell=200) == gps
    assert visits(keys.assign(shape=points), cell=200) == gps
    assert visits(keys.assign(lat_lng=pair), cell=200) == gps
    assert visits(keys.assign(location=pair), cell=200, axes="latlon") == gps
    with pytest.raises(WayfoldError, match="`axes='latlon'` or `axes='lonlat'`"):
        visits(keys.assign(location=pair), cell=200)


@pytest.mark.parametrize("epsg", [4326, 3857, 32632])
def test_geoparquet_in_any_projection(gps, tmp_path, epsg):
    x, y = Transformer.from_crs(4326, epsg, always_xy=True).transform(GPS.lon, GPS.lat)
    column = {"encoding": "WKB", "geometry_types": ["Point"], "crs": CRS(epsg).to_json_dict()}
    about = {"version": "1.0.0", "primary_column": "geometry", "columns": {"geometry": column}}
    table = pa.table(GPS[["id", "time"]].assign(geometry=shapely.to_wkb(shapely.points(x, y))))
    pq.write_table(
        table.replace_schema_metadata({"geo": json.dumps(about)}), tmp_path / "a.parquet"
    )
    assert visits(tmp_path / "a.parquet", cell=200) == gps


def test_degrees_named_x_and_y_are_told_from_slow_metres(gps):
    tracks = GPS.rename(columns={"lon": "x", "lat": "y"})
    assert visits(tracks, cell=200) == gps
    assert visits(tracks, cell=0.004)[0]["cell"][0].endswith("y12000")


@pytest.mark.parametrize("header", ["id time lon lat", "ID  Date  Time  Lon  Lat"])
def test_a_header_separated_by_spaces(gps, tmp_path, header):
    rows = [f"  {it.id}   {it.time:%d.%m.%Y %H:%M:%S} {it.lon} {it.lat}" for it in GPS.itertuples()]
    (tmp_path / "a.dat").write_text("\r\n".join(["Logger export", "", header, *rows]))
    assert visits(tmp_path / "a.dat", cell=200) == gps


def test_an_ordinary_csv_may_hold_other_separators(tmp_path):
    notes = GPS.assign(note="1;2;3|4|5 6 7")
    notes.to_csv(tmp_path / "notes.csv", index=False)
    assert visits(tmp_path / "notes.csv", cell=200) == visits(GPS, cell=200)
    rooms = pd.DataFrame({"time": TIMES[::3], "zone": ["waiting room 1", "big scan room"] * 15})
    rooms.to_csv(tmp_path / "rooms.csv", index=False)
    assert visits(tmp_path / "rooms.csv") == visits(rooms)


def test_several_columns_of_time(gps):
    assert visits(GPS.assign(t=10 * FRAME, local_time=TIMES.strftime("%H:%M:%S")), cell=200) == gps
    parts = {
        part: getattr(TIMES, part) for part in ("year", "month", "day", "hour", "minute", "second")
    }
    assert visits(GPS.drop(columns="time").assign(**parts), cell=200) == gps
    with pytest.raises(WayfoldError, match="time or t"):
        visits(GPS.assign(t=FRAME), cell=200)


def test_a_folder_of_geolife(gps, tmp_path):
    heading = "Geolife trajectory\nWGS 84\nAltitude is in Feet\nReserved 3\n"
    heading += "0,2,255,My Track,0,0,2,8421376\n0\n"
    for track, rows in GPS.groupby("id"):
        (folder := tmp_path / "Data" / f"00{track // 2}" / "Trajectory").mkdir(
            parents=True, exist_ok=True
        )
        days = (rows.time - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
        date = rows.time.dt.strftime("%d/%m/%Y" if track else "%Y-%m-%d")
        table = rows[["lat", "lon"]].assign(
            a=0, b=492, days=days, date=date, time=rows.time.dt.time
        )
        text = heading + table.to_csv(header=False, index=False)
        (folder / f"{track}.PLT").write_text(text, newline="\r\n")
    assert visits(tmp_path / "Data", cell=200) == gps
    people = wayfold.summarise(tmp_path, cell=200, keep_ids=True, keep_people=True).to_pandas()
    assert people.groupby("track_id").person.first().to_dict() == {
        "000:0": 0,
        "000:1": 0,
        "001:2": 1,
    }


def test_zones_as_a_data_frame(tmp_path):
    zones = pd.DataFrame({"name": ["a", "b"], "x0": [0, 90], "y0": 0, "x1": [90, 200], "y1": 400})
    zones.to_csv(tmp_path / "zones.csv", index=False)
    expected = visits(WALKS, zones=tmp_path / "zones.csv", frame_rate=5)
    shapes = zones[["name"]].assign(geometry=shapely.box(zones.x0, 0, zones.x1, 400))
    for frame in zones, pa.table(zones), shapes:
        assert visits(WALKS, zones=frame, frame_rate=5) == expected
    assert wayfold.describe(WALKS, zones=zones, frame_rate=5, out=tmp_path / "run").tracks == 3


def test_a_saved_grid_remembers_its_columns(walks, tmp_path):
    export = WALKS.assign(x=100 * WALKS.x, y=100 * WALKS.y).set_axis(["n", "who", "a", "b"], axis=1)
    columns = {"time_column": "n", "id_column": "who", "x_column": "a", "y_column": "b"}
    wayfold.summarise(export, unit="cm", out=(grid := tmp_path / "v.parquet"), **columns, **VIDEO)
    assert visits(export.rename(columns=str.upper), grid=grid) == walks
    assert visits(export.assign(a=WALKS.x, b=WALKS.y), grid=grid, unit="m") == walks
    assert visits(WALKS, grid=grid, frame_rate=5) == walks  # Other columns bring no centimetres.

"""However a file spells the same tracks, the visits are the same."""

import re
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.algorithms.cells import match_cells
from wayfold.tracks.geometry.zone_files import read_zones

BEGAN = datetime(2024, 3, 13, 23, 59, 30, tzinfo=UTC)  # the tracks cross midnight
HEADER = ("track_id", "time", "x", "y")
ROWS = [
    (name, BEGAN + timedelta(seconds=step), 0.5 + 1.25 * step, start + slope * step)
    for name, start, slope in (("007", 0.25, 0.5), ("7", 30.5, -0.25))
    for step in range(60)
]


def write(path, rows=ROWS, header=HEADER, *, time=datetime.isoformat, number=str, separator=","):
    lines = [header, *((name, time(at), number(x), number(y)) for name, at, x, y in rows)]
    path.write_text("".join(separator.join(line) + "\n" for line in lines), encoding="utf-8")
    return path


def visits(*sources, **options):
    return wayfold.summarise(*sources, cell=10, features="paper", keep_ids=True, **options)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return visits(write(tmp_path_factory.mktemp("clean") / "clean.csv"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "the [odd] name's.csv"


def test_the_clean_file_gives_the_cells_that_its_lines_cross(clean):
    first = [row for row in clean.to_pylist() if row["track_id"] == "007"]
    assert [row["cell"] for row in first[:5]] == ["x0y0", "x1y0", "x2y0", "x2y1", "x3y1"]
    assert set(clean["track_id"].to_pylist()) == {"007", "7"}


@pytest.mark.parametrize(
    "header",
    [
        ("ID", "Timestamp", "X", "Y"),
        ("MMSI", "BaseDateTime", "pos_x", "pos_y"),
        (" Track ID", " Date/Time", " x [m]", " y [m]"),
        ("trolley_id", "tracked_at", "x (metres)", "y/m"),
    ],
)
def test_other_column_names(path, clean, header):
    assert visits(write(path, header=header)).equals(clean)


def test_options_name_any_column(path, clean):
    options = {"id_column": "wer", "time_column": "wann", "x_column": "a", "y_column": "b"}
    assert visits(write(path, header=tuple(options.values())), **options).equals(clean)


@pytest.mark.parametrize("separator", [";", "\t", "|"])
def test_separators_with_decimal_commas(path, clean, separator):
    write(path, separator=separator, number=lambda value: str(value).replace(".", ","))
    assert visits(path).equals(clean)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\r\n", 30),
        lambda text: "Carts of store 12\n\n" + text,
        lambda text: "Carts of store 12,,,\n,,,\n" + text,
        lambda text: "Carts; exported 13.03.2024, by hand\n" + text.replace(",", ";"),
        lambda text: text.replace("\n", "\n\n", 9) + ",,,\n\n",
        lambda text: text.replace("\n7,", "\ntrack_id,time,x,y\n7,", 1),
        lambda text: text.replace(",", ", ").replace("\n", ",\n"),
    ],
)
def test_files_as_people_save_them(path, clean, change):
    path.write_bytes(change(write(path).read_text()).encode())
    assert visits(path).equals(clean)


@pytest.mark.parametrize(
    "spell",
    [
        lambda at: at.strftime("%Y-%m-%d %H:%M:%S"),
        lambda at: at.strftime("%Y/%m/%d %H:%M:%S.000"),
        lambda at: at.strftime("%d.%m.%Y %H:%M:%S"),
        lambda at: at.strftime("%d/%m/%y %H:%M:%S"),
        lambda at: at.strftime("%m/%d/%Y %I:%M:%S %p"),
        lambda at: at.strftime("%d-%b-%Y %H:%M:%S"),
        lambda at: at.strftime('"%B %d, %Y %H:%M:%S"'),
        lambda at: at.strftime("%Y%m%dT%H%M%SZ"),
        lambda at: at.strftime("%Y%m%d%H%M%S"),
        lambda at: at.astimezone(timezone(timedelta(hours=at.second % 2))).isoformat(),
        lambda at: str(at.timestamp()),
        lambda at: str(int(1000 * at.timestamp())),
        lambda at: str(10**9 * int(at.timestamp())),
        lambda at: str((at - BEGAN).seconds),
    ],
)
def test_spellings_of_time(path, clean, spell):
    assert visits(write(path, time=spell)).equals(clean)


def test_a_date_beside_the_time_of_day(path, clean):
    write(path, header=("id", "Date,Time", "x", "y"), time=lambda at: f"{at:%d/%m/%Y,%H:%M:%S}")
    assert visits(path).equals(clean)


def test_day_and_month_that_cannot_be_told_apart(path, clean):
    write(path, time=lambda at: f"{at - timedelta(days=9):%d/%m/%Y %H:%M:%S}")
    with pytest.raises(WayfoldError, match=r"04/03/2024.*`date_order='dmy'`"):
        visits(path)
    assert visits(path, date_order="dmy").equals(clean)
    assert not visits(path, date_order="mdy").equals(clean)


def test_frames_and_centimetres_are_never_guessed(path, clean):
    spelling = {"time": lambda at: str(25 * (at - BEGAN).seconds), "number": lambda m: str(100 * m)}
    write(path, header=("id", "frame", "x_cm", "y_cm"), **spelling)
    with pytest.raises(WayfoldError, match="`frame_rate=`"):
        visits(path)
    assert visits(path, frame_rate=25).equals(clean)
    write(path, header=("id", "frame", "x", "y"), **spelling)
    assert visits(path, frame_rate=25, unit="cm").equals(clean)
    path.write_text(path.read_text().replace("\n", "\n,,[cm],[cm]\n", 1))
    assert visits(path, frame_rate=25).equals(clean)


def test_a_spreadsheets_serial_dates(path, clean):
    write(path, time=lambda at: str(25569 + at.timestamp() / 86400))
    with pytest.raises(WayfoldError, match="`time_unit='days'`"):
        visits(path)
    assert visits(path, time_unit="days").equals(clean)


def test_petrack(tmp_path, clean):
    rows = "".join(
        f"{n}\t{16 * (t - BEGAN).seconds} {100 * x} {100 * y} 170\n" for n, t, x, y in ROWS
    )
    path = tmp_path / "run.txt"
    path.write_text("# framerate: 16 fps\n# id frame x/cm y/cm z/cm\n\n" + rows)
    assert visits(path).equals(clean)
    path.write_text(rows)
    with pytest.raises(WayfoldError, match="`unit='m'`"):
        visits(path)
    with pytest.raises(WayfoldError, match="`frame_rate=`"):
        visits(path, unit="cm")
    assert visits(path, unit="cm", frame_rate=16).equals(clean)


@pytest.mark.parametrize("comment", ["# Jülich, 20 °C".encode("latin-1"), "# 東京 €".encode()])
def test_petrack_comments_in_any_encoding(tmp_path, clean, comment):
    rows = [f"{name} {(at - BEGAN).seconds} {x} {y}".encode() for name, at, x, y in ROWS]
    (path := tmp_path / "run.txt").write_bytes(b"\r\n".join([comment, *rows, b"  " + comment]))
    assert visits(path, unit="m", frame_rate=1).equals(clean)


def test_text_with_the_frame_before_the_id(tmp_path, clean):
    rows = sorted(((at - BEGAN).seconds, name, x, y) for name, at, x, y in ROWS)
    np.savetxt(path := tmp_path / "run.txt", np.array(rows, dtype=object), "%s")
    assert visits(path, unit="m", frame_rate=1).equals(clean)


def test_frames_and_ids_that_cannot_be_told_apart(tmp_path):
    rows = [(frame, name, 8 * frame, 2 * name) for frame in range(30) for name in range(3)]
    np.savetxt(path := tmp_path / "run.txt", rows, "%d")
    options = {"unit": "m", "frame_rate": 1}
    with pytest.raises(WayfoldError, match="`id_column='1'` or `id_column='2'`"):
        visits(path, **options)
    assert len(visits(path, id_column="1", **options)["track_id"].unique()) == 30
    assert len(visits(path, id_column="2", **options)["track_id"].unique()) == 3
    np.savetxt(path, rows, "%d", header="frame id x y")
    assert len(visits(path, **options)["track_id"].unique()) == 3


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("cart[1]", {"cart[1]"}),
        ("Cart[12]", {"cart[12]"}),
        ("cart[1*", {"cart[1]", "cart[12]"}),
        ("cart[1-2]", {"cart1", "cart2"}),
        ("cart[?]", {"cart?"}),
        ("a\\*", {"a\\b"}),
    ],
)
def test_brackets_are_part_of_a_name(name, left_out):
    tags = ["cart[1]", "cart[12]", "cart1", "cart2", "cart?", "a\\b"]
    rows = pd.DataFrame([(tag, *row[1:]) for tag in tags for row in ROWS[:60]], columns=HEADER)
    assert set(tags) - set(visits(rows, exclude=name)["track_id"].to_pylist()) == left_out
    assert set(np.array(tags)[match_cells(tags, name)]) == left_out


def test_a_name_with_brackets_stands_for_no_other_cell():
    assert not match_cells(["till1"], "till[1]").any()


def test_a_tag_that_is_also_a_pattern_is_a_question():
    rows = pd.DataFrame(ROWS, columns=HEADER).replace({"007": "?"})
    rows = pd.concat([rows, rows[:60].assign(track_id="cart")])
    with pytest.raises(WayfoldError, match=r"such as 7.*'\[\?\]'"):
        visits(rows, exclude="?")


@pytest.mark.parametrize(
    ("rows", "real"),
    [
        ("Total,20,0,60,80", None),
        ("Grand total:,,,60,", None),
        ("GESAMT,0,0,80,40", None),
        ("Sum", None),
        ("Floor 1 total,20,0,60,80\nc,40,0,50,40\nTotal,60,0,110,120", "c"),
        ("c,40,0,50,40\nÖsszesen,60,0,110,120", "c"),
        ("Total,40,0,60,40", "Total"),
        ("Dim sum hall,0,0,80,40", "Dim sum hall"),
    ],
)
def test_a_row_of_totals_is_no_zone(tmp_path, rows, real):
    zones = tmp_path / "zones.csv"
    zones.write_text(f"name,x_min,y_min,x_max,y_max\na,0,0,20,40\nb,20,0,40,40\n{rows}\n")
    assert {zone.name for zone in read_zones(zones, None).zones} == {"a", "b", real} - {None}


def test_rows_shuffled_and_spread_over_files(tmp_path, clean):
    rows = [ROWS[at] for at in np.random.default_rng(0).permutation(len(ROWS))]
    files = [write(tmp_path / f"{part}.csv", rows[part::3]) for part in range(3)]
    assert visits(*files).equals(clean)


def test_tables_and_data_frames(clean, tmp_path):
    frame = pd.DataFrame(ROWS, columns=HEADER)
    frame.to_parquet(tmp_path / "tracks.parquet")
    for source in (frame, pa.table(frame), tmp_path / "tracks.parquet"):
        assert visits(source).equals(clean)


def test_without_ids_each_file_is_a_track(tmp_path, clean):
    for name, rows in pd.DataFrame(ROWS, columns=HEADER).groupby("track_id"):
        rows.drop(columns="track_id").to_csv(tmp_path / f"{name}.csv")
    assert visits(list(tmp_path.iterdir())).equals(clean)


def gpx(path, *, timed=True):
    point = '<trkpt lat="{}" lon="8.5">' + "<time>{}</time>" * timed + "</trkpt>"
    north = [point.format(47 + at / 1e5, ROWS[at][1].isoformat()) for at in range(51)]
    track = f"<trk><trkseg>{''.join(north)}</trkseg></trk>"
    path.write_text(f'<?xml version="1.0"?><gpx version="1.1">{track * 2}</gpx>')
    return path


def test_gpx_tracks_are_measured_in_metres(tmp_path):
    found = visits(gpx(tmp_path / "walk.gpx")).to_pandas().groupby("track_id")["up"].sum()
    # A degree of latitude is 111,171 m at 47 degrees north.
    assert found.to_dict() == pytest.approx({"walk:1": 55.59, "walk:2": 55.59}, rel=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: re.sub(r"<(/?)(?=\w)", r"<\1g:", text).replace('1.1"', '1.1" xmlns:g="urn:g"'),
        lambda text: text.replace("<time>", "<time>\n  ").replace("</time>", " </time>"),
        lambda text: text.replace("<trk>", "<trk><name>Zürich</name>"),
        lambda text: text.replace("</time>", "</time><extensions><time>0</time></extensions>"),
        lambda text: text.replace("2024-03-", "2024-3-"),
    ],
)
def test_gpx_as_programs_write_it(tmp_path, change):
    plain = visits(path := gpx(tmp_path / "walk.gpx"))
    path.write_text(change(path.read_text()), encoding="latin-1")
    assert visits(path).equals(plain)


def test_gpx_entities_are_not_expanded(tmp_path):
    path = gpx(tmp_path / "walk.gpx")
    path.write_text(path.read_text().replace("<gpx", '<!DOCTYPE gpx [<!ENTITY a "aa">]><gpx'))
    with pytest.raises(WayfoldError, match="declares the entity a"):
        visits(path)


def test_gpx_without_times(tmp_path):
    with pytest.raises(WayfoldError, match="times on only 0 of 102"):
        visits(gpx(tmp_path / "route.gpx", timed=False))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"id,time,x,y\n", "no fixes"),
        (b"id,time,timestamp,x,y\n1,1,1,1,1\n", "time or timestamp.*`time_column=`"),
        (b"id,user_id,time,x,y\n1,1,1,1,1\n", "id or user_id.*`id_column=`"),
        (b"time,x,y,lat,lon\n1,1,1,1,1\n", "x and y or lon and lat"),
        (b"id,x,y\n1,1,1\n", "no times"),
        (b"id,time,a,b\n1,1,1,1\n", "columns are: id, time, a, b"),
        (b"time,x,y\nnoon,1,1\nlater,2,2\n", "'noon'"),
        (b"time,x,y\n5,1,1\n5,20,20\n", "same time"),
        (b"time;x;y\n1;1,250;2\n2;1,500;2\n", "decimals or thousands"),
        (b"time,x [px],y [px]\n1,1,1\n", "unit of length"),
        (b"time,lat,lon\n1,135.2,34.6\n2,135.3,34.6\n", "swapped"),
        ("id,time,x,y\nRené,1,1,1\n".encode("utf-16"), "UTF-8"),
        (b"PAR1 and then nothing", "Cannot read"),
    ],
)
def test_a_file_that_lacks_something_gets_a_message(path, content, message):
    path.write_bytes(content)
    with pytest.raises(WayfoldError, match=message):
        visits(path)

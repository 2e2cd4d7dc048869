"""CSV by RFC 4180. A broken row takes no others with it, and written text reads back the same."""

import csv
import gzip
import json
import random
import re

import pyarrow as pa
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.tracks.database import scratch_database
from wayfold.tracks.readers.registry import open_table
from wayfold.tracks.table_files import write_table
from wayfold.tracks.visit_files import read_visits

PIECES = [*"\"\"'',,;|\\ \t\r\n=+-@#.ab1\xa0\u2003\ufeff\0é店🛒", "\r\n", "007", "-3", "m", "[cm]"]
PIECES += ["=1+1", "cell", "track_id", "NULL", "1,2,a\n", '""']


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.csv"


@pytest.fixture(scope="module")
def read():
    with scratch_database() as database:
        yield lambda path: open_table(database, path, lambda row: False).to_arrow_table()


def walk(path, count, changes, header="id,time,x,y,z"):
    rows = {at: f"a,{at},{at / 100},{at / 200},1.7" for at in range(count)} | changes
    path.write_text("\n".join([header, *rows.values()]) + "\n", newline="")
    return path


def tally(path):
    return json.loads(wayfold.summarise(path, cell=1).schema.metadata[b"wayfold"])["fixes"]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.choice([0, 1, 1, 1, 2, 3, 6])))


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_quoted_values_are_read_even_if_they_first_appear_late(path, read, separator, line_end):
    notes = ['said "hi", left; ran', '"', "two\nlines", "a\r\n\r\nb", "C:\\logs, old\\", 'a\\"b']
    notes = ["ok"] * 25_000 + notes + ["see\n1,2,3\nabove", "ok"]
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=line_end).writerow(["t", "note", "x"])
        for at, note in enumerate(notes):
            field = note if note == "ok" else '"' + note.replace('"', '""') + '"'
            file.write(separator.join([str(at), field, "5"]) + line_end)
    assert read(path).select(["note", "x"]).to_pydict() == {"note": notes, "x": ["5"] * len(notes)}


def test_doubled_quotes_in_an_unused_column(path):
    rows = [f'a,"said ""hi"", left",{at},{at / 10},0' for at in range(40)]
    rows[1::2] = [f"a,ok,{at},{at / 10},0" for at in range(1, 40, 2)]
    path.write_text("\n".join(["id,note,time,x,y", *rows]))
    found = tally(path)
    assert (found["fixes"], found["dropped"]) == (40, {})


def test_all_three_line_ends_in_one_file(path, read):
    path.write_bytes(b"id,x\r\nann,1\rbob,2\ncy,3\r\n")
    assert read(path)["id"].to_pylist() == ["ann", "bob", "cy"]


def test_padded_quotes_and_inch_marks_are_no_faults(path, read):
    path.write_text('"a", "b" ,c\n "1,5", "x ""y"""  ,12" nail\n')
    assert read(path).to_pylist() == [{"a": "1,5", "b": 'x "y"', "c": '12" nail'}]


@pytest.mark.parametrize(
    "changes",
    [
        {30_000: '"a,30000,300,150,1.7'},
        {30_000: 'a,30000,300,150,"1.7'},
        {30_000: 'a,30000,"300"5,150,1.7'},
        {30_000: "a,30000,7,300,150,1.7"},
        {30_000: "a,30000,300,150,1.7,,9"},
        {30_000: '"a,30000,300,150,1.7', 35_000: '"a,35000,350,175,1.7'},
        {30_000: '"a,30000,300,150,1.7', 35_000: 'a",35000,350,175,1.7'},
        {30_000: 'a,30000,300,150,"1.7', 30_001: 'a,30001,300,150,1.7"'},
        {30_000: 'a,30000,300,150,"1.7', 31_000: "a,3", 35_000: 'a,35000",350,175,1.7'},
    ],
)
def test_a_stray_quote_or_an_extra_field_gives_its_line(path, changes):
    with pytest.raises(WayfoldError, match="Line 30002 of"):
        wayfold.summarise(walk(path, 40_000, changes), cell=10)


def test_the_line_counts_titles_empty_lines_and_line_breaks_in_values(path):
    walk(path, 10, {1: '\na,1,0,0,"1\n7"', 5: 'a,5,0,0,"1'}, header="Title\r\rid,time,x,y,z")
    with pytest.raises(WayfoldError, match="Line 11 of"):
        wayfold.summarise(path, cell=1)


@pytest.mark.parametrize(
    "changes", [{200: "a,200,1.0,1.7"}, {399: "a,399,3.99,1"}, {399: "End of the report"}]
)
def test_a_row_that_lacks_a_field_is_dropped_and_counted(path, changes):
    found = tally(walk(path, 400, changes))
    assert (found["fixes"], found["dropped"]) == (400, {"no_position": 1})


def test_an_export_may_omit_empty_fields_at_the_end_or_add_them(path):
    changes = {7: "a,7,0.07,0.035,1.7,tired", 9: "a,9,0.09,0.045,1.7,,,"}
    assert tally(walk(path, 400, changes, header="id,time,x,y,z,note"))["dropped"] == {}


def test_a_compressed_file(path):
    packed = path.with_suffix(".csv.gz")
    packed.write_bytes(gzip.compress(walk(path, 400, {}).read_bytes()))
    assert tally(packed) == tally(path)


@pytest.mark.parametrize("seed", range(4))
def test_any_table_of_text_survives_and_holds_no_formula(path, read, seed):
    rng = random.Random(seed)
    for _ in range(25):
        names = list({(it := random_text(rng)).casefold(): it for _ in range(rng.randint(1, 4))})
        names = [name.replace("\0", "") + "." * at or "cell" for at, name in enumerate(names)]
        rows = [[random_text(rng) for _ in names] for _ in range(rng.randint(0, 30))]
        rows.insert(rng.randint(0, len(rows)), names)
        table = pa.table(list(zip(*rows, strict=True)), names)
        write_table(path, table)
        assert read(path).equals(table)
        with path.open(newline="", encoding="utf-8") as file:
            written = [value for row in csv.reader(file) for value in row]
        live = [it for it in written if it.lstrip(" ").startswith(tuple("=+-@\t\r"))]
        assert all(re.fullmatch(r"-[\d.]+", it) for it in live)


def test_numbers_and_ordinary_text_are_written_as_they_are(path):
    cells = ["-3", "x1y-2", "'s-Hertogenbosch", "007", "h", "cell", "-1+1"]
    write_table(path, pa.table({"cell": pa.array(cells).dictionary_encode(), "=n": [-3] * 7}))
    with path.open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["cell", "'=n"],
            *([cell, "-3"] for cell in [*cells[:-1], "'-1+1"]),
        ]


def test_visits_with_any_names_give_the_same_flows_as_csv_and_as_parquet(tmp_path):
    rng = random.Random(0)
    ids, cells = (sorted({random_text(rng) for _ in range(count)}) for count in (400, 30))
    rows = [
        {"track_id": name, "step": step, "cell": cell}
        for name in ids
        for step, cell in enumerate(["door", rng.choice(cells), "door"])
    ]
    paths = [tmp_path / "visits.csv", tmp_path / "visits.parquet"]
    for path in paths:
        write_table(path, pa.Table.from_pylist(rows))
    assert read_visits(paths[0]).table.to_pylist() == rows
    text, binary = (wayfold.flows(path, after="door") for path in paths)
    assert text.equals(binary)
    assert len(text) > 10

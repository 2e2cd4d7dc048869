import json
from collections import Counter
from datetime import UTC, datetime

import pyarrow as pa
import pytest

import wayfold
from wayfold.tracks.live.channels import TopicMessage
from wayfold.tracks.live.messages import Fix, MessageReader
from wayfold.tracks.options import KeyOptions
from wayfold.tracks.visit_files import read_visits

NOON = 1709553600  # 2024-03-04 12:00 UTC
PLAIN = {"track_id": 7, "time": NOON, "x": 1.5, "y": 2}
FIX = Fix(("7", "", ""), NOON, 1.5, 2.0, "")
PHONE = {"_type": "location", "_id": "9f", "t": "u", "tid": "JP", "tst": NOON, "created_at": 1}
PHONE |= {"lat": 60.1, "lon": 24.9, "acc": 12, "alt": 3, "BSSID": "0:1", "inregions": ["home"]}


@pytest.fixture(scope="module")
def read():
    walk = pa.table({"time": range(30), "x": range(30), "y": [5] * 30})
    spec = read_visits(wayfold.summarise(walk, cell=10)).spec

    def fixes_and_faults(*messages, crs=None, **options):
        dropped = Counter()
        reader = MessageReader(KeyOptions(**options), spec.model_copy(update={"crs": crs}), dropped)
        return list(reader.read(messages)), dropped

    return fixes_and_faults


@pytest.mark.parametrize(
    ("message", "options"),
    [
        (json.dumps(PLAIN), {}),
        ("\ufeff" + json.dumps(PLAIN) + "\r\n", {}),
        (json.dumps([PLAIN]).encode("utf-8-sig"), {}),
        ({"ID": 7.0, "Timestamp": 1000 * NOON, "X": "1.5", "Y": "2"}, {}),
        ({"tagId": " 7 ", "ts": "2024-03-04T14:00:00+02:00", "x_cm": 150, "y_cm": 200}, {}),
        (PLAIN | {"time": "2024-03-04 14:00"}, {"time_zone": "europe/helsinki"}),
        (PLAIN | {"time": datetime(2024, 3, 4, 12, tzinfo=UTC)}, {}),
        ({"id": 7, "frame": 25 * NOON, "x": 1500, "y": 2000}, {"frame_rate": 25, "unit": "mm"}),
        ({"tag": {"id": 7}, "time": NOON, "data": {"at": {"x": 1.5, "y": 2, "z": 0}}}, {}),
        ({"id": 7, "t": NOON, "position": {"x": 1.5, "y": 2}, "speed": {"x": 0, "y": 0}}, {}),
        (
            {"who": {"mac": 7}, "id": 99, "when": [NOON], "point": [1.5, 2]},
            {
                "id_column": "who.mac",
                "time_column": "when.0",
                "x_column": "point.0",
                "y_column": "Point.1",
            },
        ),
        (TopicMessage("7", json.dumps({"time": NOON, "x": 1.5, "y": 2}).encode()), {}),
    ],
)
def test_each_spelling_is_the_same_fix(read, message, options):
    assert read(message, message, **options) == ([FIX, FIX], {})


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b'{"track_id": 7, "x": 1.', "malformed"),
        (b"\xff\x00\xfe", "malformed"),
        pytest.param(b"[" * 100_000, "malformed", id="deep"),
        (b"12.5", "malformed"),
        (PLAIN | {"track_id": "long" * 100}, "malformed"),
        ({}, "no_keys"),
        (PLAIN | {"x": {"a": 1}}, "no_keys"),
        (PLAIN | {"x": None}, "no_position"),
        (PLAIN | {"x": True}, "no_position"),
        (json.dumps(PLAIN | {"y": float("nan")}), "no_position"),
        (PLAIN | {"y": 10**400}, "no_position"),
        (PLAIN | {"time": "soon"}, "no_time"),
        (PLAIN | {"time": float("inf")}, "no_time"),
        (PLAIN | {"track_id": None}, "no_id"),
        ({"time": NOON, "x": 1, "y": 1}, "no_id"),
        (PLAIN | {"track_id": "Staff-2"}, "excluded"),
        (PHONE, "no_keys"),
    ],
)
def test_a_bad_message_is_counted_and_harms_no_other(read, message, cause):
    assert read(PLAIN, message, b" ", PLAIN, exclude="staff*") == ([FIX, FIX], {cause: 1})


@pytest.mark.parametrize(("exclude", "left"), [("7", []), ("north:7", ["south:7"])])
def test_an_id_is_excluded_with_or_without_its_recording(read, exclude, left):
    messages = [PLAIN | {"camera": camera} for camera in ("North", "south")]
    fixes, _ = read(*messages, recording_column="camera", exclude=exclude)
    assert [fix[0][0] for fix in fixes] == left


def test_a_bad_first_message_does_not_decide_the_keys(read):
    nested = {"id": 7, "time": NOON, "at": {"x": 1.5, "y": 2}}
    assert read(nested | {"at": None}, nested) == ([FIX], {"no_keys": 1})
    nested = {"time": NOON, "tag": {"id": 7, "x": 1.5, "y": 2}}
    assert read(nested | {"tag": {"x": 1, "y": 1}}, nested)[0][1] == FIX


def test_owntracks(read):
    messages = [
        TopicMessage("owntracks/jane/phone", json.dumps(PHONE).encode()),
        PHONE | {"topic": "owntracks/joe/phone"},
        PHONE,
        PHONE | {"_type": "transition"},
        {"_type": "lwt"},
        PHONE | {"lat": 0, "lon": 0},
    ]
    fixes, dropped = read(*messages, crs="EPSG:32635")
    assert fixes == [
        Fix((n, "", ""), NOON, 24.9, 60.1, "") for n in ("jane/phone", "joe/phone", "JP")
    ]
    assert dropped == {"not_a_location": 2, "no_lock": 1}


def test_the_warning_names_keys_and_no_value(read, caplog):
    read(*[{"id": 7, "time": NOON, "across": 12.345, "along": 67.891}] * 2)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "across, along" in warning
    assert "x_column=" in warning
    assert "12.3" not in warning

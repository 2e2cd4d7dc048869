"""`wayfold watch` as a process, with real pipes, signals and a real broker on loopback."""

import getpass
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import paho.mqtt.client as mqtt
import pandas as pd
import pyarrow.parquet as pq
import pytest

import wayfold
from wayfold.envs.store import simulate_store
from wayfold.tracks.live.channels import BrokerAccess, open_source
from wayfold.tracks.visit_files import read_all_visits

KEYS = ["track_id", "step"]
MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
needs_broker = pytest.mark.skipif(not MOSQUITTO, reason="mosquitto is not installed")


@pytest.fixture(scope="module")
def tracks():
    """Six shoppers, of whom some are in the store as the hour changes."""
    table = simulate_store(6, rate=1).to_pandas().drop(columns="habit")
    return table.assign(time=table.time + 3400).sort_values("time")


@pytest.fixture(scope="module")
def lines(tracks):
    return [json.dumps(row) + "\n" for row in tracks.to_dict("records")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    visits = wayfold.summarise(simulate_store(30, rate=1, seed=1), cell=10)
    folder = tmp_path_factory.mktemp("watch") / "run"
    wayfold.MovementModel(chains=1, sweeps=10).fit(visits).save(folder)
    return folder


@pytest.fixture(scope="module")
def grid(run, tracks):
    wayfold.summarise(tracks, grid=run, keep_ids=True, out=run.with_name("grid.parquet"))
    return run.with_name("grid.parquet")


@pytest.fixture
def fixes(lines, tmp_path):
    (tmp_path / "fixes.jsonl").write_text("".join(lines))
    return tmp_path / "fixes.jsonl"


def events_in(text, kind="visit"):
    events = [event for event in map(json.loads, text.splitlines()) if event["event"] == kind]
    return pd.DataFrame(events)


def assert_are_the_visits(found, grid):
    expected = pd.read_parquet(grid)
    found = found.sort_values(KEYS, ignore_index=True)[expected.columns]
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)


def stored_in(folder):
    return pd.concat(map(pd.read_parquet, sorted(folder.glob("*.parquet"))))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_visits_and_forecasts_are_those_of_summarise_and_predict(run, grid, fixes, capsys):
    assert wayfold.watch(run, from_=fixes).dropped == {}
    visits = events_in(capsys.readouterr().out).sort_values(KEYS, ignore_index=True)
    assert_are_the_visits(visits, grid)
    forecasts = wayfold.predict(run, grid).to_pandas().drop(columns="horizon")
    pd.testing.assert_frame_equal(visits[forecasts.columns], forecasts, check_dtype=False)


def test_the_expected_arrivals_follow_the_true_ones(run, tracks):
    watcher = wayfold.Watcher(run, reach="x4y3", within=60, every=10)
    events = watcher.update(tracks) + watcher.close()
    forecasts = pd.DataFrame(event for event in events if "expected" in event)
    entries = tracks[(tracks.x // 10 == 4) & (tracks.y // 10 == 3)].groupby("track_id").time.min()
    true = forecasts.time.map(lambda now: entries.between(now, now + 60).sum())
    assert (forecasts.expected - true).abs().mean() < 0.6 * (true - true.mean()).abs().mean()
    assert forecasts.expected.between(forecasts.low, forecasts.high).all()
    # Looking ahead changes no visit and no forecast.
    plain = wayfold.Watcher(run).update(tracks)
    assert all(event in events for event in plain if event["event"] == "visit")


def test_the_hourly_files_hold_whole_tracks_for_the_other_commands(grid, fixes, tmp_path):
    out, events = tmp_path / "visits", tmp_path / "events.jsonl"
    for _ in range(2):
        wayfold.watch(grid, from_=fixes, to=events, out=out)
    names = [f"1970-01-01T0{hour}Z{again}.parquet" for hour in "01" for again in ("-2", "")]
    assert sorted(path.name for path in out.iterdir()) == names
    assert {path.stat().st_mode & 0o077 for path in (out, events, *out.iterdir())} == {0}
    first, second = (pd.read_parquet(out / name) for name in names[1::2])
    assert not set(first.track_id) & set(second.track_id)
    assert_are_the_visits(pd.concat([first, second]), grid)
    assert "probability" not in events.read_text()

    visits = read_all_visits([out])
    assert (len(visits.lengths), visits.gate(5).people) == (12, 6)
    assert visits.tally.fixes == 2 * len(fixes.read_text().splitlines())
    flows = [wayfold.flows(it, after="x0y0")["count"].to_numpy() for it in (out, grid)]
    assert (flows[0] == 2 * flows[1]).all()


def test_stored_occupancy_hides_small_counts(grid, tmp_path):
    crowd = [
        {"id": i, "time": t, "x": 5 + 10 * (i > 4), "y": 5} for t in range(7) for i in range(9)
    ]
    paths = {name: tmp_path / name for name in ("from_", "to", "occupancy")}
    paths["from_"].write_text("\n".join(map(json.dumps, crowd)))
    wayfold.watch(grid, **paths)
    assert events_in(paths["to"].read_text(), "occupancy").counts[1] == {"x0y0": 5, "x1y0": 4}
    stored = paths["occupancy"].read_text().splitlines()
    assert json.loads(stored[1]) == {"event": "occupancy", "time": 5, "counts": {"x0y0": 5}}


def test_an_endless_line_is_skipped(grid, fixes, capsys):
    fixes.write_text("1" * 3_000_000 + "\n" + fixes.read_text())
    assert wayfold.watch(grid, from_=fixes).dropped == {"malformed": 1}
    assert_are_the_visits(events_in(capsys.readouterr().out), grid)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reach": "x0y0"}, "`within=SECONDS` together"),
        ({"reach": "x0y0", "within": 60}, "has no model"),
        ({"from_": "nowhere.jsonl"}, "Cannot open nowhere.jsonl"),
        ({"from_": "."}, "Cannot read the fixes"),
        ({"to": "fixes.jsonl"}, "is the same as `from_=`"),
        ({"out": "fixes.jsonl"}, "it is a file"),
        ({"x_column": "east"}, "No message was usable. A message has no column east"),
        ({"from_": "mqtt://127.0.0.1"}, "HOST:PORT/TOPIC"),
        ({"from_": "mqtt://ann:secret@127.0.0.1/a"}, "^[^:]*WAYFOLD_MQTT_PASSWORD"),
        ({"to": "mqtt://127.0.0.1/a/#"}, "Only a subscription has wildcards"),
    ],
)
def test_a_mistake_is_named(grid, fixes, monkeypatch, options, message):
    monkeypatch.chdir(fixes.parent)
    with pytest.raises(wayfold.WayfoldError, match=message):
        wayfold.watch(grid, **{"from_": fixes} | options)


@contextmanager
def watching(wayfold_command, *arguments, prefix=()):
    """Yield the command's process, and the list into which its lines are read."""
    pipes, printed = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE), []
    command = [*prefix, wayfold_command, "watch", *map(str, arguments)]
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        reader = threading.Thread(target=lambda: any(map(printed.append, process.stdout)))
        reader.start()
        try:
            assert process.stderr.readline() == "Watching.\n"
            yield process, printed
            process.wait(60)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            reader.join()


@pytest.mark.parametrize(
    "stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_signal_ends_every_track_and_writes_its_visits(
    wayfold_command, grid, lines, tmp_path, stop
):
    with watching(wayfold_command, grid, "--out", tmp_path) as (process, printed):
        process.stdin.writelines(lines)
        process.stdin.flush()
        wait_until(lambda: printed)
        os.kill(process.pid, stop) if stop == signal.SIGTERM else os.killpg(process.pid, stop)
        assert f"Read {len(lines):,} messages" in process.stderr.read()
    assert process.returncode == 128 + stop
    assert_are_the_visits(stored_in(tmp_path), grid)
    assert_are_the_visits(events_in("".join(printed)), grid)


@pytest.mark.slow
def test_a_kill_loses_only_the_last_seconds(wayfold_command, grid, lines, tmp_path):
    with watching(wayfold_command, grid, "--out", tmp_path) as (process, printed):
        for part in lines[:500], lines[500:1000]:
            process.stdin.writelines(part)
            process.stdin.flush()
            time.sleep(5)
        settled = events_in("".join(printed))
        time.sleep(10)
        os.killpg(process.pid, signal.SIGKILL)
    assert len(settled.merge(stored_in(tmp_path))) == len(settled) > 20


def test_no_write_holds_a_coordinate(wayfold_command, run, tracks, lines, tmp_path):
    calls = "trace=write,pwrite64,writev,pwritev,sendto,sendmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-xx", "-s", "9999999", "-e", calls, "-o"]
    arguments = run, "--out", tmp_path / "visits", "--reach", "x4y0", "--within", 60, "--every", 60
    with watching(wayfold_command, *arguments, prefix=[*strace, tmp_path / "trace"]) as (
        process,
        _,
    ):
        broken = [lines[0][:-9] + "\n", lines[1].replace('"x"', '"across"')]
        process.stdin.writelines(broken + lines)
        process.stdin.close()
    texts = re.findall(r'"([\\x0-9a-f]+)"', (tmp_path / "trace").read_text())
    written = bytes.fromhex("".join(texts).replace("\\x", ""))
    assert b'"cell": "x4y0"' in written
    assert b"PAR1" in written
    for value in tracks[["x", "y"]].to_numpy().ravel():
        assert value.tobytes() not in written
        assert value < 10 or repr(float(value))[:8].encode() not in written
    for path in (tmp_path / "visits").iterdir():
        assert pq.read_schema(path).names[3:] == [*wayfold.load(run).features, "person"]


class LocalBroker:
    """A mosquitto on a free port of loopback, which keeps its sessions when it is restarted."""

    def __init__(self, folder, *settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.config, self.url = folder / "mosquitto.conf", f"mqtt://127.0.0.1:{self.port}"
        usual = f"listener {self.port} 127.0.0.1", f"user {getpass.getuser()}", "log_dest none"
        stored = "persistence true", f"persistence_location {folder}/", "max_queued_messages 0"
        self.config.write_text("\n".join([*usual, *stored, *settings, ""]))

    def __enter__(self):
        self.process = subprocess.Popen([MOSQUITTO, "-c", self.config])

        def is_listening():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", self.port))

        wait_until(is_listening, 30)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    @contextmanager
    def client(self, name, topic=None):
        """Yield a client, and the payloads that it has received."""
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, name, clean_session=False)
        received, subscribed = [], threading.Event()
        client.on_message = lambda *given: received.append(given[2].payload.decode())
        client.on_subscribe = lambda *_: subscribed.set()
        client.reconnect_delay_set(0.05, 0.05)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        client.subscribe(topic or "nothing", qos=1)
        assert subscribed.wait(30)
        try:
            yield client, received
        finally:
            client.disconnect()
            client.loop_stop()


@needs_broker
def test_nothing_is_lost_when_the_broker_restarts(wayfold_command, grid, lines, tmp_path):
    with LocalBroker(tmp_path, "allow_anonymous true") as broker:
        channels = "--from", f"{broker.url}/store/+/fixes", "--to", f"{broker.url}/store/events"
        with (
            broker.client("tags") as (tags, _),
            broker.client("reader", "store/events") as (_, received),
            watching(wayfold_command, grid, *channels, "--out", tmp_path) as (process, _),
        ):
            sent = [tags.publish("store/1/fixes", line, qos=1) for line in lines]
            wait_until(sent[len(sent) // 3].is_published)
            broker.__exit__()
            assert not sent[-1].is_published()
            broker.__enter__()
            wait_until(sent[-1].is_published)
            # A later track shows when the last of those has been read.
            for second in range(40):
                fix = {"track_id": "last", "time": 9000 + second, "x": second, "y": 5}
                tags.publish("store/1/fixes", json.dumps(fix), qos=1)
            wait_until(lambda: any("x2y0" in it and "last" in it for it in received))
            process.terminate()
            assert "Lost the broker" in process.stderr.read()
            wait_until(lambda: any("x3y0" in it and "last" in it for it in received))
    published = events_in("\n".join(received)).drop_duplicates()
    for visits in published, stored_in(tmp_path):
        assert_are_the_visits(visits[visits.track_id != "last"], grid)


@needs_broker
def test_tls_and_a_password(tmp_path, monkeypatch):
    key, certificate, passwords = (tmp_path / name for name in ("key", "certificate", "passwords"))
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = "-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    subprocess.run(["mosquitto_passwd", "-b", "-c", passwords, "ann", "secret"], check=True)
    settings = f"keyfile {key}", f"certfile {certificate}", f"password_file {passwords}"

    def connect(url, ca_file=certificate):
        with open_source(f"{url}/fixes", BrokerAccess("test", ca_file)) as source:
            return source.is_connected

    with LocalBroker(tmp_path, *settings) as broker:
        url = f"mqtts://ann@127.0.0.1:{broker.port}"
        with pytest.raises(wayfold.WayfoldError, match="WAYFOLD_MQTT_PASSWORD"):
            connect(url)
        monkeypatch.setenv("WAYFOLD_MQTT_PASSWORD", "secret")
        assert connect(url)
        with pytest.raises(wayfold.WayfoldError, match=r"verify failed.*`ca_file=`"):
            connect(url, None)
        with pytest.raises(wayfold.WayfoldError, match="Cannot use the broker"):
            connect(broker.url)
    with pytest.raises(wayfold.WayfoldError, match="that it is running"):
        connect(url)


@needs_broker
@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written(
    wayfold_command, repository, snippets, run, tracks, tmp_path, monkeypatch
):
    """But on six shoppers, faster, and with a run that is there already."""
    monkeypatch.chdir(tmp_path)
    tracks.to_parquet("tracks.parquet")
    *_, broker, watch, replay, flows = (
        [word.replace("1884", str(port)) for word in words]
        for port in [LocalBroker(tmp_path).port]
        for words in snippets("docs/live-tutorial.md")
    )
    shutil.copytree(run, "runs/store")
    watch[watch.index("x9y0")], flows[flows.index("x2y6")] = "x4y0", "x0y0"
    with subprocess.Popen([MOSQUITTO, *broker[1:]], stderr=subprocess.DEVNULL) as mosquitto:
        try:
            with watching(wayfold_command, *watch[2:]) as (process, printed):
                script = repository / replay[1]
                subprocess.run([sys.executable, script, *replay[2:-1], "600"], check=True)
                wait_until(lambda: any('"track_id": "5"' in line for line in printed))
                process.send_signal(signal.SIGINT)
        finally:
            mosquitto.terminate()
    assert events_in("".join(printed), "occupancy").expected.max() > 0.5
    subprocess.run([wayfold_command, *flows[1:]], check=True)
    assert pd.read_csv("flows.csv")["count"].sum() >= 5

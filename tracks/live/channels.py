"""Where messages come from and events go: JSON lines in a file or a standard stream, or MQTT.

A message is never stored or logged. One from MQTT is acknowledged once it is in memory.
"""

import json
import os
import queue
import select
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol, TextIO
from urllib.parse import SplitResult, unquote, urlsplit

from ...core.errors import WayfoldError, import_extra
from ...core.progress import log

STANDARD = "-"
READ_BYTES, MAX_MESSAGE_BYTES = 1 << 18, 1 << 20
BATCH_MESSAGES, MAX_QUEUED = 5000, 500_000
USERNAME, PASSWORD = "WAYFOLD_MQTT_USERNAME", "WAYFOLD_MQTT_PASSWORD"
CONNECT_SECONDS, DELIVERY_SECONDS, SESSION_SECONDS = 10.0, 5.0, 86_400
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_TOO_LONG = b"?"  # It stands in for such a message, and is no JSON.


class TopicMessage(NamedTuple):
    topic: str
    payload: bytes


Received = Sequence[bytes | TopicMessage]


class MessageSource(Protocol):
    is_connected: bool
    """Whether silence means that nothing was sent."""

    def receive(self, seconds: float) -> Received | None:
        """Wait at most this long, and return what has arrived, or None after the last message."""

    def stop(self) -> None:
        """Take no more. `receive` still returns what was taken already."""


class EventSink(Protocol):
    def send(self, events: Sequence[Mapping[str, Any]]) -> None:
        """Pass the events on at once."""


class BrokerAccess(NamedTuple):
    client_id: str
    ca_file: str | None


@contextmanager
def open_source(name: str, access: BrokerAccess) -> Iterator[MessageSource]:
    if "://" in name:
        with _connection(name, "from_", access) as broker:
            yield broker
    else:
        with _descriptor(name, "from_", os.O_RDONLY | os.O_NONBLOCK) as descriptor:
            yield LineSource(descriptor)


@contextmanager
def open_sink(name: str, option: str, access: BrokerAccess) -> Iterator[EventSink]:
    if "://" in name:
        with _connection(name, option, access) as broker:
            yield broker
    elif name == STANDARD:
        yield LineSink(sys.stdout, option)
    else:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with _descriptor(name, option, flags) as descriptor:
            yield LineSink(open(descriptor, "w", closefd=False), option)  # noqa: SIM115


@contextmanager
def _descriptor(name: str, option: str, flags: int) -> Iterator[int]:
    try:
        descriptor = os.dup(0) if name == STANDARD else os.open(name, flags, 0o600)
    except OSError as error:
        raise WayfoldError(f"Cannot open {name}: {error.strerror}. Check `{option}=`.") from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class LineSource:
    """Reads whole lines, as many as are there."""

    is_connected = True

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._rest = descriptor, b""
        self._is_over = self._is_stopped = self._is_skipping = False

    def receive(self, seconds: float) -> Received | None:
        if self._is_over:
            return None
        is_ready = select.select([self._descriptor], [], [], seconds)[0]
        self._is_over = self._is_stopped  # One more read takes what is in a pipe.
        if not is_ready:
            return []
        chunk = self._read()
        *lines, self._rest = (self._rest + (chunk or b"\n")).replace(b"\r", b"\n").split(b"\n")
        self._is_over |= not chunk
        if self._is_skipping and lines:
            lines[0], self._is_skipping = _TOO_LONG, False
        if len(self._rest) > MAX_MESSAGE_BYTES:
            self._rest, self._is_skipping = b"", True
        return lines

    def stop(self) -> None:
        self._is_stopped = True

    def _read(self) -> bytes:
        try:
            return os.read(self._descriptor, READ_BYTES)
        except OSError as error:
            message = f"Cannot read the fixes: {error.strerror}. Check `from_=`."
            raise WayfoldError(message) from None


class ReaderGone(Exception):
    """The program that read the events has ended."""


class LineSink:
    def __init__(self, file: TextIO, option: str) -> None:
        self._file, self._option = file, option

    def send(self, events: Sequence[Mapping[str, Any]]) -> None:
        try:
            self._file.write("".join(json.dumps(event) + "\n" for event in events))
            self._file.flush()
        except OSError as error:
            # Python would try again at its exit, and print the error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._file.fileno())
            if isinstance(error, BrokenPipeError):
                raise ReaderGone from None
            message = f"Cannot write the events: {error.strerror}. Check `{self._option}=`."
            raise WayfoldError(message) from None


class Broker:
    """One topic of an MQTT broker, to subscribe or to publish to. It reconnects by itself.

    A subscription is a persistent session with QoS 1, so the broker keeps what is sent meanwhile.
    """

    def __init__(self, url: str, option: str, access: BrokerAccess) -> None:
        self._mqtt = import_extra("paho.mqtt.client", "mqtt")
        self._option, self._access, self._is_source = option, access, option == "from_"
        self._address, self._topic = _parse_url(url, option)
        self._name = f"{self._address.hostname}:{self._port}"
        self._inbox: queue.SimpleQueue[TopicMessage] = queue.SimpleQueue()
        self._answered, self._refusal = threading.Event(), ""
        self.is_connected = self._is_stopped = False
        self._unconfirmed, self._confirmed = set[int](), deque[int]()  # the ids of messages

    @property
    def _port(self) -> int:
        return self._address.port or _PORTS[self._address.scheme]

    def connect(self) -> None:
        # Version 5 lets the broker send ahead, so a burst does not overflow its short queue.
        for version in self._mqtt.MQTTv5, self._mqtt.MQTTv311:
            self._client, self._refusal = self._new_client(version), ""
            self._answered.clear()
            try:
                self._client.connect(self._address.hostname, self._port, **self._session(version))
            except (OSError, ValueError) as error:
                hint = "`ca_file=`" if isinstance(error, ssl.SSLError) else "that it is running"
                raise self._error(getattr(error, "strerror", None) or str(error), hint) from None
            self._client.loop_start()
            self._answered.wait(CONNECT_SECONDS)
            if self.is_connected:
                return
            self.stop()
            self._is_stopped = False
            if "authorized" in self._refusal or "password" in self._refusal:
                raise self._error(self._refusal, f"the variables {USERNAME} and {PASSWORD}")
        raise self._error(self._refusal or "no answer", "whether it needs mqtt:// or mqtts://")

    def receive(self, seconds: float) -> Received | None:
        received: list[TopicMessage] = []
        with suppress(queue.Empty):
            while len(received) < BATCH_MESSAGES:
                received.append(self._inbox.get(not (received or self._is_stopped), seconds))
        return received or (None if self._is_stopped else [])

    def send(self, events: Sequence[Mapping[str, Any]]) -> None:
        for event in events:
            # An occupancy is only of use now, so no broker or queue keeps it.
            qos = int(event["event"] == "visit")
            outcome = self._client.publish(self._topic, json.dumps(event), qos)
            if outcome.rc == self._mqtt.MQTT_ERR_QUEUE_SIZE:
                raise self._error("it has taken no event for too long", "that it is running")
            if qos:
                self._unconfirmed.add(outcome.mid)
        self._n_unconfirmed()

    def _n_unconfirmed(self) -> int:
        while self._confirmed:
            self._unconfirmed.discard(self._confirmed.popleft())
        return len(self._unconfirmed)

    def stop(self) -> None:
        if self._is_stopped:
            return
        deadline = time.monotonic() + DELIVERY_SECONDS
        while self._n_unconfirmed():
            if time.monotonic() > deadline:
                log.warning(f"The broker at {self._name} has not confirmed the last visits.")
                break
            time.sleep(0.01)
        self._is_stopped = True
        self._client.disconnect()
        self._client.loop_stop()

    def _new_client(self, version: Any) -> Any:
        mqtt, address = self._mqtt, self._address
        kept = {} if version == mqtt.MQTTv5 else {"clean_session": not self._is_source}
        client_id = self._access.client_id if self._is_source else ""
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id, protocol=version, **kept)
        if username := unquote(address.username or "") or os.environ.get(USERNAME):
            client.username_pw_set(username, os.environ.get(PASSWORD))
        if address.scheme == "mqtts":
            try:
                client.tls_set_context(ssl.create_default_context(cafile=self._access.ca_file))
            except OSError as error:
                raise WayfoldError(
                    f"Cannot read the certificates in {self._access.ca_file}: {error.strerror}. "
                    "Give `ca_file=` a PEM file."
                ) from None
        client.reconnect_delay_set(0.05, 0.25)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_subscribe, client.on_message = self._on_subscribe, self._on_message
        client.on_publish = self._on_publish
        return client

    def _session(self, version: Any) -> dict[str, Any]:
        if version != self._mqtt.MQTTv5 or not self._is_source:
            return {}
        properties = self._mqtt.Properties(self._mqtt.PacketTypes.CONNECT)
        properties.SessionExpiryInterval, properties.ReceiveMaximum = SESSION_SECONDS, 65_535
        return {"clean_start": False, "properties": properties}

    def _on_connect(self, client: Any, _: Any, flags: Any, reason: Any, __: Any) -> None:
        if self._is_source and not reason.is_failure:
            client.subscribe(self._topic, qos=1)
        else:
            self._on_answer(reason)

    def _on_subscribe(self, client: Any, _: Any, mid: int, reasons: list, __: Any) -> None:
        self._on_answer(reasons[0])

    def _on_answer(self, reason: Any) -> None:
        refusal = str(reason).lower() if reason.is_failure else ""
        if self._answered.is_set() and not refusal:
            log.info(f"Connected to the broker at {self._name} again.")
        elif self._answered.is_set() and refusal != self._refusal:
            log.warning(f"The broker at {self._name} refuses: {refusal}.")
        self.is_connected, self._refusal = not refusal, refusal
        self._answered.set()

    def _on_disconnect(self, *_: Any) -> None:
        if self.is_connected and not self._is_stopped:
            log.warning(f"Lost the broker at {self._name}, and will keep trying to connect.")
        self.is_connected = False
        self._answered.set()

    def _on_message(self, client: Any, _: Any, message: Any) -> None:
        while self._inbox.qsize() > MAX_QUEUED and not self._is_stopped:
            time.sleep(0.01)
        payload = message.payload if len(message.payload) <= MAX_MESSAGE_BYTES else _TOO_LONG
        self._inbox.put(TopicMessage(message.topic, payload))

    def _on_publish(self, client: Any, _: Any, mid: int, *__: Any) -> None:
        self._confirmed.append(mid)

    def _error(self, reason: str, what: str) -> WayfoldError:
        return WayfoldError(
            f"Cannot use the broker at {self._name}: {reason.rstrip('.')}. "
            f"Check `{self._option}=`, and {what}."
        )


@contextmanager
def _connection(url: str, option: str, access: BrokerAccess) -> Iterator[Broker]:
    broker = Broker(url, option, access)
    broker.connect()
    try:
        yield broker
    finally:
        broker.stop()


def _parse_url(url: str, option: str) -> tuple[SplitResult, str]:
    """Return a broker's address and the topic. No message repeats a URL, which may be secret."""
    try:
        address = urlsplit(url.replace("#", "%23").replace("?", "%3F"))
        is_valid = address.scheme in _PORTS and address.hostname and address.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not (topic := unquote(address.path[1:])):
        raise WayfoldError(f"Give `{option}=` a file, mqtt://HOST:PORT/TOPIC, or mqtts:// for TLS.")
    if address.password:
        raise WayfoldError(
            f"Others can see a password in `{option}=`. Put it in the variable {PASSWORD}."
        )
    levels = topic.split("/")
    wild = [level for level in levels if "+" in level or "#" in level]
    if wild and (option != "from_" or set(wild) - {"+", "#"} or "#" in levels[:-1]):
        raise WayfoldError(
            f"`{option}=` cannot have the topic {topic}. Only a subscription has wildcards, each "
            "a whole level: + for any one, and # for all the rest."
        )
    return address, topic

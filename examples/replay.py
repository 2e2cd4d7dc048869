"""Send a Parquet file of tracks to an MQTT broker on this machine, as its tags would have.

python examples/replay.py TRACKS PORT TOPIC SPEED

A SPEED of 60 replays a minute each second. The file has `track_id`, `time` in seconds, `x` and `y`.
"""

import json
import sys
import time

import paho.mqtt.client as mqtt
import pyarrow.parquet as pq

path, port, topic, speed = sys.argv[1:]
fixes = pq.read_table(path, columns=["track_id", "time", "x", "y"]).sort_by("time").to_pylist()

client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
client.connect("127.0.0.1", int(port))
client.loop_start()
start = time.monotonic()
for number, fix in enumerate(fixes, start=1):
    due = start + (fix["time"] - fixes[0]["time"]) / float(speed)
    time.sleep(max(due - time.monotonic(), 0))
    sent = client.publish(topic, json.dumps(fix), qos=1)
    if number % 1000 == 0 or number == len(fixes):
        while sent.rc == mqtt.MQTT_ERR_SUCCESS and not sent.is_published():
            time.sleep(0.01)
client.disconnect()
client.loop_stop()

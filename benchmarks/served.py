"""`train` with three owners' servers, beside the same job with three actors.

unshare --net --pid --mount --fork --mount-proc --kill-child python benchmarks/served.py grid office

It needs root and iproute2. Each owner is a host made of namespaces, with a disk of its own and one
link, to the learner. This process carries every packet of those links, delays it, and keeps a copy.
Nothing has a route out. Times are of the whole command, by the clock on the wall.
"""

import argparse
import fcntl
import json
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict, deque
from pathlib import Path

import numpy as np

WAYFOLD = str(Path(sys.executable).with_name("wayfold"))
GRID_EXPERTS = "naming", "dense", "sparse"
CASES = {
    "grid": ("wayfold/Grid-v0", GRID_EXPERTS, "dqn", False),
    "rewards": ("wayfold/Grid-v0", GRID_EXPERTS[::-1], "dqn", True),
    "office": ("wayfold/Office-v0", ("office3", "office1", "office2"), "plan", True),
    "courier": ("wayfold/Courier-v0", ("naming", "numbering", "naming"), "none", False),
}
"""The environment, the experts, the policy, and whether it learns the first expert's reward."""
OWNER = """
mount -t tmpfs none {shared} && mount -t tmpfs none /dev/shm && cd /dev/shm
echo 'from wayfold.envs.experts import {expert} as expert' > owner{number}.py
echo started; read
ip address add 10.77.{number}.2/24 dev far{number} && ip link set far{number} up
{wayfold} serve --env {env} --expert owner{number}:expert {flags} \
    --listen 10.77.{number}.2:7700 --invite own.invite > /dev/null 2>&1 &
until [ -e own.invite ]; do sleep 0.1; done
tr -d '\\n' < own.invite; echo; read; cat own.server/sent.jsonl
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def new_tunnel(name):
    """A network interface whose packets this process reads and writes."""
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, 0x400454CA, struct.pack("16sH22x", name.encode(), 0x1001))  # TUNSETIFF
    return descriptor


class Links(threading.Thread):
    """Carries packets between pairs of tunnels, each after `delay` seconds."""

    def __init__(self, pairs, delay):
        super().__init__(daemon=True)
        self.peer = {**dict(pairs), **{far: near for near, far in pairs}}
        self.delay, self.captured, self.is_up = delay, [], True

    def run(self):
        queue = deque()
        while self.is_up:
            wait = max(queue[0][0] - time.monotonic(), 0) if queue else 0.2
            for end in select.select([*self.peer], [], [], wait)[0]:
                self.captured.append(packet := os.read(end, 65_536))
                queue.append((time.monotonic() + self.delay, self.peer[end], packet))
            while queue and queue[0][0] <= time.monotonic():
                os.write(*queue.popleft()[1:])


def unencrypted_bytes(packets):
    """Return the bytes of all TCP streams, and those outside TLS's hellos and encrypted records."""
    streams = defaultdict(dict)
    for packet in (packet for packet in packets if packet[0] >> 4 == 4 and packet[9] == 6):
        segment = packet[4 * (packet[0] & 15) :]
        first, payload = int.from_bytes(segment[4:8]), segment[4 * (segment[12] >> 4) :]
        streams[packet[12:20] + segment[:4]].update(enumerate(payload, first))
    total = outside = 0
    for stream in streams.values():
        data, at = bytes(stream[number] for number in sorted(stream)), 0
        # Types 22, 20 and 23 are a hello, the switch to encryption, and encrypted data.
        while at < len(data) and data[at] in ((20, 23) if at else (22,)):
            at += 5 + int.from_bytes(data[at + 3 : at + 5])
        total, outside = total + len(data), outside + max(len(data) - at, 0)
    return total, outside


def train(case, experts, folder, seed):
    env, _, policy, pays = CASES[case]
    words = [word for expert in experts for word in ("--expert", expert)]
    words += ["--reward-of", experts[0]] * pays
    command = [WAYFOLD, "train", "--env", env, "--policy", policy, "--seed", str(seed), *words]
    began = time.perf_counter()
    subprocess.run([*command, "--out", "run"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    seconds, result = (
        time.perf_counter() - began,
        json.loads((folder / "run/result.json").read_text()),
    )
    assert not result["faults"]
    return {"seconds": seconds, "accuracy": result["task_accuracy"], "return": result.get("return")}


def with_actors(case, folder, seed):
    for number, expert in enumerate(CASES[case][1]):
        (folder / f"owner{number}.py").write_text(
            f"from wayfold.envs.experts import {expert} as expert"
        )
    return train(case, [f"owner{number}:expert" for number in range(3)], folder, seed)


def with_servers(case, folder, seed, delay):
    env, experts, _, pays = CASES[case]
    hosts, pairs = [], []
    for number, expert in enumerate(experts):
        flags = "--share-rewards" * (pays and number == 0)
        blanks = {"expert": expert, "number": number, "env": env, "flags": flags}
        script = OWNER.format(shared=folder, wayfold=WAYFOLD, **blanks)
        own = "--net", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        hosts.append(host := subprocess.Popen(["unshare", *own, "bash", "-c", script], **pipes))
        assert host.stdout.readline() == "started\n"
        pairs.append((new_tunnel(f"near{number}"), new_tunnel(f"far{number}")))
        ip(f"link set far{number} netns {host.pid}")
        ip(f"address add 10.77.{number}.1/24 dev near{number}")
        ip(f"link set near{number} up")
        print(file=host.stdin)
    for number, host in enumerate(hosts):
        (folder / f"{number}.invite").write_text(host.stdout.readline())

    (links := Links(pairs, delay)).start()
    row = train(case, [f"{number}.invite" for number in range(3)], folder, seed)
    links.is_up = False
    links.join()
    logs = [host.communicate("\n")[0].splitlines() for host in hosts]
    for end in links.peer:
        os.close(end)
    traffic, unencrypted = unencrypted_bytes(links.captured)
    return row | {"requests": max(map(len, logs)), "bytes": traffic, "unencrypted": unencrypted}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if socket.if_nameindex() != [(1, "lo")]:
        parser.error("Run it under `unshare`, as above, which gives it a network of its own.")
    ip("link set lo up")
    arms = {
        "actors": with_actors,
        "servers": lambda *job: with_servers(*job, delay=0),
        "servers, 100 ms each way": lambda *job: with_servers(*job, delay=0.1),
    }
    for case in arguments.cases:
        seconds = defaultdict(list)
        for seed in range(arguments.seeds):
            for name, arm in arms.items():
                with tempfile.TemporaryDirectory() as folder:
                    row = arm(case, Path(folder), seed)
                seconds[name].append(row["seconds"])
                print(f"{case}, seed {seed}, {name}: {row}", flush=True)
        for name in [*arms][1:]:
            ratio = np.median(np.divide(seconds[name], seconds["actors"]))
            print(f"{case}, {name}: {ratio:.2f} times as long as with actors", flush=True)


if __name__ == "__main__":
    main()

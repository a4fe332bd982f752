"""A chaos script: it kills the leader of `keelq dev` again and again, and checks that each message arrives once.

    keelq dev --dir .keelq &
    python chaos.py .keelq

It signals only processes that `keelq dev` listed or that it started itself. Those that it started stay running.
"""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import keelq

KILLS = 3


def until_ready(url: str) -> None:
    for _ in range(600):
        try:
            if httpx.get(f"{url}/readyz", trust_env=False).is_success:
                return
        except httpx.RequestError:
            pass
        time.sleep(0.1)
    sys.exit(f"{url} did not come back")


def kill_leaders(client: keelq.Client, listing: Path) -> None:
    nodes = json.loads(listing.read_text())
    for _ in range(KILLS):
        time.sleep(0.5)
        leader = client.transfer_leader()["leader"]
        node = next(node for node in nodes if node["name"] == leader)
        # An id in an old listing may be another process's by now.
        if Path(f"/proc/{node['pid']}/cmdline").read_text().split("\0")[:-1] != node["argv"]:
            sys.exit(f"{listing} is out of date")
        os.kill(node["pid"], signal.SIGKILL)
        time.sleep(0.5)
        with open(listing.with_name(f"{leader}.log"), "a") as log:
            node["pid"] = subprocess.Popen(node["argv"], stdout=log, stderr=log).pid
        listing.write_text(json.dumps(nodes))
        until_ready(node["url"])
        print(f"killed {leader}, and started it again as process {node['pid']}")


def main(listing: Path) -> None:
    client = keelq.Client([node["url"] for node in json.loads(listing.read_text())])
    queue, sent = client.queue(f"chaos-{uuid.uuid4().hex}"), 0
    queue.create()
    with ThreadPoolExecutor() as threads:
        faults = threads.submit(kill_leaders, client, listing)
        while not faults.done():
            queue.enqueue(sent)
            sent += 1
        faults.result()
    arrived: list[int] = []
    while messages := queue.dequeue_many(1000, wait=0, visibility="immediate"):
        arrived += [message.payload for message in messages]
    queue.drop(force=True)
    if arrived != list(range(sent)) or not client.verify()["consistent"]:
        sys.exit(f"sent {sent}, but {len(arrived)} arrived, or the replicas differ")
    print(f"sent {sent}, and each arrived once, in order")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else ".keelq") / "nodes.json")

"""A program on the Python client of whichever release runs it.

    holder.py REQUEST_ID NODE STOP_FILE

It waits for a card, and keeps it with a short TTL until the file exists.
"""

import sys
from pathlib import Path

from slotbus.client import Client


def hold(request_id, node, stop_file):
    def say_queued(_):
        print("queued", flush=True)

    terms = {"request_id": request_id, "node": node, "gpu": 1, "ttl_s": 10, "wait_s": 3600}
    with Client() as client, client.lease(**terms, on_queued=say_queued) as lease:
        print("granted", flush=True)
        while not stop_file.exists():
            lease.wait_lost(0.1)
            lease.check()
        print("nodes:", *sorted(row.node for row in client.nodes()))


if __name__ == "__main__":
    hold(sys.argv[1], sys.argv[2], Path(sys.argv[3]))

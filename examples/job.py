"""Run a command on a GPU of this machine, and stop it if the lease is lost.

python examples/job.py NODE python train.py

NODE is this machine's name in `slotbus nodes`. `slotbus run` does the same, and also confines
the command to its cards.
"""

import os
import subprocess
import sys

from slotbus.client import Client, SlotbusError


def run_job(node: str, command: list[str]) -> int:
    with (
        Client() as client,
        client.lease(
            gpu=1,
            cpu=1,
            memory="1g",
            node=node,
            on_queued=lambda queued: print("waiting:", queued.detail, file=sys.stderr),
        ) as lease,
        subprocess.Popen(command, env=os.environ | lease.env) as job,
    ):
        lease.on_change(lambda lease: job.terminate() if lease.lost else None)
        status = job.wait()
        lease.check()
        return status


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        sys.exit(run_job(sys.argv[1], sys.argv[2:]))
    except SlotbusError as error:
        sys.exit(str(error))

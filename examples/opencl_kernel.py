"""Lease OpenCL compute units on this machine, and run a kernel on just that many.

    slotbus up --opencl
    python examples/opencl_kernel.py NODE --units 1 --seconds 30

NODE is this machine's name in `slotbus nodes`, which meanwhile shows less free `cpu` if the
device is the CPU.
"""

import argparse
import sys
import time

import numpy as np
import pyopencl as cl

from slotbus.client import Client, SlotbusError

LENGTH = 1_000_000
SOURCE = """
__kernel void square(__global long *out) {
    long i = get_global_id(0);
    out[i] = i * i;
}
"""


def leased_device(env: dict[str, str], units: int) -> cl.Device:
    """Nothing enforces compute units, so keep to them with a sub-device where there can be one."""
    platform, position = map(int, env["SLOTBUS_SLOT_OPENCL_DEVICES"].split(":"))
    device = cl.get_platforms()[platform].get_devices()[position]
    equally = cl.device_partition_property.EQUALLY
    if units < device.max_compute_units and equally in device.partition_properties:
        return device.create_sub_devices([equally, units])[0]
    return device


class Squares:
    def __init__(self, device: cl.Device) -> None:
        context = cl.Context([device])
        self._queue = cl.CommandQueue(context)
        self._kernel = cl.Program(context, SOURCE).build().square
        self._buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, LENGTH * 8)

    def total(self) -> int:
        squares = np.empty(LENGTH, dtype=np.int64)
        self._kernel(self._queue, (LENGTH,), None, self._buffer)
        cl.enqueue_copy(self._queue, squares, self._buffer)
        return int(squares.sum())


def main(node: str, units: int, seconds: float) -> None:
    wanted = {"gcompute_units": units, "gmemory": "64m"}
    with Client() as client, client.lease(resources=wanted, node=node) as lease:
        device = leased_device(lease.env, units)
        print(f"compute units: {device.max_compute_units} of {device.name}", flush=True)
        squares = Squares(device)
        print(f"sum of squares: {squares.total()}", flush=True)
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            squares.total()
            lease.check()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("node")
    parser.add_argument("--units", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0, help="keep the kernel running")
    try:
        main(**vars(parser.parse_args()))
    except SlotbusError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)

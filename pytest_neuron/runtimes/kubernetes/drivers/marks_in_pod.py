"""Prints which cores of a pod's devices the driver has marked.

Its source is run in pods, with the standard library only. The first argument is the source of
`mark_probe.py`. Each further one is a device: the number in its name, a colon, its cores.
"""

import json
import os
import sys
from typing import Any


def main(source: str, *devices: str) -> None:
    probe: dict[str, Any] = {"__name__": "mark_probe"}
    exec(source, probe)
    root = os.environ.get("NEURON_SIM_ROOT", "")
    nodes = probe["Nodes"](probe["system_ioctl"])
    if root:
        nodes = probe["simulated_nodes"](f"{root}/opt/aws/neuron/lib/chip.py")
    marks = []
    for device in devices:
        index, cores = device.split(":")
        marks.append(nodes.marks(f"{root}/dev/neuron{index}", int(cores)))
    print(json.dumps(marks))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        print(repr(error))
        sys.exit(1)

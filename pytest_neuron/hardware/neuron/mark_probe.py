"""A child process that asks the driver which cores are marked (reserved).

It must be a process of its own: closing the descriptor that it opens clears the caller's marks.
It reads a question from each line, and answers with a line of JSON. A string is a complaint.

    {"marks": NODE, "slots": N, "keep_open": BOOL}    a boolean for each slot
    {"open": NODE}                                    the errno of an ordinary open, or 0

Run as a script, with the standard library only.
"""

import ctypes
import errno
import json
import os
import struct
import sys
from collections.abc import Callable

CRWL_NC_RANGE_MARK_EXT0 = 0xC0504E55
# nc_count, start_nc_index, end_nc_index, max_nc_available (out), bitmap[8] (out)
ARGUMENT = struct.Struct("=4I8Q")
_UNTOUCHED = 0xFFFFFFFF

Ioctl = Callable[[int, int, "ctypes.Array[ctypes.c_char]"], int]


def system_ioctl(descriptor: int, request: int, argument: "ctypes.Array[ctypes.c_char]") -> int:
    """The errno, or 0. `fcntl.ioctl` may skip the copy-back on an error, which is all we get."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.ioctl(descriptor, ctypes.c_ulong(request), argument) == 0:
        return 0
    return ctypes.get_errno()


def count_free(descriptor: int, first: int, size: int, ioctl: Ioctl) -> int:
    """Ask for one core more than the window has. That marks nothing, yet it counts the free."""
    packed = ARGUMENT.pack(size + 1, first, first + size - 1, _UNTOUCHED, *[0] * 8)
    argument = ctypes.create_string_buffer(packed, ARGUMENT.size)
    code = ioctl(descriptor, CRWL_NC_RANGE_MARK_EXT0, argument)
    available: int = ARGUMENT.unpack(argument.raw)[3]
    if code != errno.EBUSY:
        raise ValueError(f"the call gave {errno.errorcode.get(code, 'success')}, not EBUSY")
    if available > size:
        raise ValueError(f"the call counted {available} free cores in a window of {size}")
    return available


def marked(descriptor: int, slots: int, ioctl: Ioctl) -> list[bool]:
    """Whether each slot of a device is marked."""
    # One call settles an idle device. Each call pushes an entry out of the driver's debugging log.
    if count_free(descriptor, 0, slots, ioctl) == slots:
        return [False] * slots
    return [count_free(descriptor, slot, 1, ioctl) == 0 for slot in range(slots)]


def system_attach(node: str) -> int:
    """Open a node as a runtime does, which takes one of the device's process slots."""
    return os.open(node, os.O_RDONLY)


class Nodes:
    """Answers questions about device nodes."""

    def __init__(self, ioctl: Ioctl, attach: Callable[[str], int] = system_attach) -> None:
        self._ioctl = ioctl
        self._attach = attach
        self._open: dict[str, int] = {}

    def marks(self, node: str, slots: int, keep_open: bool = False) -> list[bool]:
        if node not in self._open:
            self._open[node] = os.open(node, os.O_WRONLY | os.O_NONBLOCK)
        try:
            return marked(self._open[node], slots, self._ioctl)
        finally:
            if not keep_open:
                os.close(self._open.pop(node))

    def try_open(self, node: str) -> int:
        try:
            os.close(self._attach(node))
        except OSError as error:
            return error.errno or errno.EIO
        return 0


def simulated_nodes(script: str) -> Nodes:
    """Nodes whose system calls are the functions of a Python file."""
    sys.path.insert(0, os.path.dirname(script))
    module = __import__(os.path.basename(script).removesuffix(".py"))
    return Nodes(module.ioctl, getattr(module, "attach", system_attach))


def answer(nodes: Nodes, line: str) -> object:
    question = json.loads(line)
    try:
        if "open" in question:
            return nodes.try_open(question["open"])
        return nodes.marks(question["marks"], question["slots"], question["keep_open"])
    except (OSError, ValueError) as error:
        return str(error)


def main() -> None:
    nodes = Nodes(system_ioctl)
    if len(sys.argv) > 1:
        nodes = simulated_nodes(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(answer(nodes, line)), flush=True)


if __name__ == "__main__":
    main()

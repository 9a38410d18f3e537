"""The simulated driver and runtime. There is no daemon: all state is in the device nodes.

A node is a file of eight bytes for each physical core. A mark is a byte-range lock on it, which
needs no root, clears on exit and names its holder. A time stored in those bytes is a mark with no
holder, which lasts until then. A negative time in the first core's bytes is a failed reset. The
device's process slots are locks too, on bytes past the end of the file.

A GPU's node is a file of words: its UUID, its address on the bus, and then what has befallen it
(see nvml.py). Each of its users locks a range as long as the MiB that it holds.

This file stands alone, so that it can be copied into a host tree or mounted into a container:

    python chip.py hold             take the visible cores or GPUs until standard input ends
    python chip.py ls ROOT          neuron-ls
    python chip.py fail-reset NODE  leave a device as a failed reset does
    python chip.py reset NODE       mend it
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ctypes
    from typing import Any

ROOT_VARIABLE = "NEURON_SIM_ROOT"
SLOT = struct.Struct("=d")
_FLOCK = struct.Struct("hhqqi4x")
_MARK_EXT0 = 0xC0504E55
_RUNTIME_BYTES = 2_621_440
_QUEUE_BYTES = 64 << 20
_MARK_TABLE_SIZE = 512
_PROCESS_SLOTS = range(1024, 1024 + 16)
_RESET_FAILED = -1.0
_CONTEXT_MIB = 520
# Where the locks of a GPU's users begin.
_GPU_USERS = range(0, 16 << 20, 1 << 20)
# They stay open, since to close any descriptor of a file is to lose one's locks on it.
_open_gpus: dict[str, int] = {}


class NrtError(RuntimeError):
    """The runtime would not start. The reason has been logged."""


def nrt_log(function: str, message: str) -> None:
    stamp = time.strftime("%Y-%b-%d %H:%M:%S.000000")
    print(f"{stamp} {os.getpid()}:{os.getpid()} ERROR   NRT:{function:<38}{message}", flush=True)


def _refuse(function: str, message: str) -> NrtError:
    nrt_log("nrt_infodump", "Failure: NRT_FAILURE in nrt_init()")
    nrt_log("nrt_infodump", "Environment:")
    for name, value in os.environ.items():
        if name.startswith(("NEURON_", "HF_")):
            nrt_log("nrt_infodump", f"    {name}={value}")
    nrt_log(function, message)
    return NrtError("The PyTorch Neuron Runtime could not be initialized.")


def _slots(node: int) -> int:
    return os.fstat(node).st_size // SLOT.size


def _stored(node: int, slot: int) -> float:
    """The time in a slot's bytes."""
    stored: float = SLOT.unpack(os.pread(node, SLOT.size, slot * SLOT.size))[0]
    return stored


def _holder(node: int, slot: int) -> int | None:
    """The pid behind a mark, 0 if it has none, or None if the slot is free."""
    asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, slot, 1, 0)
    kind, _, _, _, pid = _FLOCK.unpack(fcntl.fcntl(node, fcntl.F_GETLK, asked))
    if kind != fcntl.F_UNLCK:
        return max(int(pid), 0)
    if _stored(node, slot) > time.time():
        return 0
    return None


def attach(path: str) -> int:
    """An open that is not write-only: it needs a working device, and a free process slot."""
    node = os.open(path, os.O_RDWR)
    if _stored(node, 0) == _RESET_FAILED:
        os.close(node)
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), path)
    for byte in _PROCESS_SLOTS:
        lock = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        try:
            fcntl.fcntl(node, fcntl.F_OFD_SETLK, lock)
        except BlockingIOError:
            continue
        return node
    os.close(node)
    raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), path)


def reset(path: str, fail: bool = False) -> None:
    """Reset a whole device. As in the driver, that clears no mark, nor the count of failures."""
    with open(path, "r+b") as node:
        if fail:
            node.write(SLOT.pack(_RESET_FAILED))
        elif SLOT.unpack(node.read(SLOT.size))[0] == _RESET_FAILED:
            node.seek(0)
            node.write(SLOT.pack(0))
        physical = _slots(node.fileno())
    if not fail:
        _write_number(f"{_sysfs(path)}/reset", 1)
        return
    _write_number(f"{_sysfs(path)}/reset", 2)
    for core in range(physical):
        counter = f"{_sysfs(path)}/neuron_core{core}/stats/other_info/reset_fail_count/total"
        _write_number(counter, _read_number(counter) + 1)


def _lnc(physical: int) -> int:
    """The physical cores in a logical one. Only a device of eight has a choice."""
    if physical != 8:
        return 1
    return int(os.environ.get("NEURON_LOGICAL_NC_CONFIG") or 2)


def _nodes(root: str) -> dict[int, str]:
    paths = {index: os.path.join(root, f"dev/neuron{index}") for index in range(64)}
    return {index: path for index, path in paths.items() if os.path.isfile(path)}


def parse_cores(text: str) -> list[int]:
    cores: list[int] = []
    for part in text.split(","):
        ends = part.split("-")
        cores.extend(range(int(ends[0]), int(ends[-1]) + 1))
    return cores


def shape() -> tuple[int, int]:
    """The visible devices, and the physical cores of each."""
    nodes = _nodes(os.environ.get(ROOT_VARIABLE, "/"))
    sizes = [os.stat(path).st_size // SLOT.size for path in nodes.values()]
    return len(nodes), max(sizes, default=0)


def claim(cores: list[int] | None = None, linger: float = 0) -> list[int]:
    """`nrt_init`: mark the cores until this process ends, and for `linger` seconds at least.

    On a host with GPUs, it takes memory on those that CUDA would show.
    """
    gpus = gpu_nodes()
    if gpus:
        return _claim_gpus(gpus, cores, linger)
    nodes = _nodes(os.environ.get(ROOT_VARIABLE, "/"))
    if not nodes:
        raise _refuse("nrt_init", "No neuron device available")
    _, physical = shape()
    lnc = _lnc(physical)
    per_device = physical // lnc
    if cores is None:
        cores = _visible_cores(nodes, per_device)
    if cores != list(range(cores[0], cores[0] + len(cores))):
        raise _refuse("nrt_allocate_neuron_cores", "Requested cores are not contiguous")
    devices = sorted({core // per_device for core in cores})
    if any(device not in nodes for device in devices):
        raise _refuse("nrt_allocate_neuron_cores", "Specified core not accessible!")

    opened = _attach_all(nodes, devices)
    slots = []
    for core in cores:
        device, position = divmod(core, per_device)
        for offset in range(lnc):
            slots.append((opened[device], position * lnc + offset))
    if not all(_mark(node, slot) for node, slot in slots):
        for node in opened.values():
            os.close(node)
        raise _refuse(
            "nrt_allocate_neuron_cores",
            f"Logical Neuron Core(s) not available - Requested:lnc{cores[0]}-lnc{cores[-1]} "
            f"Available:0 Logical Core size:{lnc}",
        )
    if linger:
        for node, slot in slots:
            os.pwrite(node, SLOT.pack(time.time() + linger), slot * SLOT.size)
    for node, slot in slots:
        _start_core(node, slot, physical)
    return cores


def gpu_nodes() -> list[str]:
    """In the order of the bus."""
    root = os.environ.get(ROOT_VARIABLE, "/")
    paths = [os.path.join(root, f"dev/nvidia{minor}") for minor in range(16)]
    return sorted(filter(os.path.isfile, paths), key=lambda path: gpu_words(path)[1])


def gpu_words(path: str) -> list[str]:
    return os.pread(_open_gpu(path), 1 << 16, 0).decode().split()


def gpu_users(path: str) -> list[tuple[int, int]]:
    """The pid and the MiB of each. The pid is 0 for a process of another namespace."""
    users = []
    for start in _GPU_USERS:
        asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, 1, 0)
        kind, _, _, length, pid = _FLOCK.unpack(fcntl.fcntl(_open_gpu(path), fcntl.F_GETLK, asked))
        if kind != fcntl.F_UNLCK:
            users.append((pid, length))
    return users


def _open_gpu(path: str) -> int:
    if path not in _open_gpus:
        _open_gpus[path] = os.open(path, os.O_RDWR | os.O_APPEND)
    return _open_gpus[path]


def visible_gpus() -> list[int]:
    """The places on the bus of those that CUDA shows. It stops at the first name that is wrong."""
    uuids = [gpu_words(path)[0] for path in gpu_nodes()]
    stated = os.environ.get("CUDA_VISIBLE_DEVICES")
    if stated is None:
        return list(range(len(uuids)))
    visible = []
    for name in stated.split(","):
        if name in uuids:
            visible.append(uuids.index(name))
        elif name.isdecimal() and int(name) < len(uuids):
            visible.append(int(name))
        else:
            break
    return visible


def _claim_gpus(nodes: list[str], gpus: list[int] | None, linger: float) -> list[int]:
    """Unlike a core, a GPU admits a second user."""
    gpus = gpus or visible_gpus()
    if not gpus:
        raise RuntimeError("No CUDA GPUs are available")
    for gpu in gpus:
        node = _open_gpu(nodes[gpu])
        for start in _GPU_USERS:
            try:
                fcntl.lockf(node, fcntl.LOCK_EX | fcntl.LOCK_NB, _CONTEXT_MIB, start)
            except OSError:
                continue
            break
        else:
            raise RuntimeError("CUDA error: out of memory")
        if linger:
            os.write(node, f"held_until={time.time() + linger}\n".encode())
    return gpus


def _visible_cores(nodes: dict[int, str], per_device: int) -> list[int]:
    stated = os.environ.get("NEURON_RT_VISIBLE_CORES")
    if stated:
        return parse_cores(stated)
    return [index * per_device + core for index in nodes for core in range(per_device)]


def _mark(node: int, slot: int) -> bool:
    """Take a slot, and say whether it was free."""
    try:
        if _holder(node, slot) is not None:
            return False
        fcntl.lockf(node, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
    except OSError:
        return False
    return True


def _start_core(node: int, slot: int, physical: int) -> None:
    """Count a new runtime's memory. A start also frees the queues that an earlier process left."""
    queues = 0
    if os.environ.get("NEURON_SIM_PROFILING") == "1":
        queues = _QUEUE_BYTES
    folder = _memory_folder(os.readlink(f"/proc/self/fd/{node}"), slot, physical)
    _write_number(f"{folder}/notifications/total", queues)
    _count_memory(folder, _RUNTIME_BYTES)


def _attach_all(nodes: dict[int, str], indices: list[int]) -> dict[int, int]:
    opened: dict[int, int] = {}
    for index in indices:
        try:
            opened[index] = attach(nodes[index])
        except OSError as error:
            for node in opened.values():
                os.close(node)
            raise _refuse("nrt_init", f"Could not open the nd{index}: {error.strerror}") from None
    return opened


def _sysfs(path: str) -> str:
    root = os.path.dirname(os.path.dirname(path))
    return f"{root}/sys/devices/virtual/neuron_device/{os.path.basename(path)}"


def _memory_folder(path: str, slot: int, physical: int) -> str:
    core = slot
    if physical == 8:
        # On trn2, sysfs doesn't list cores in logical order.
        core = (4, 5, 6, 7, 2, 3, 0, 1)[slot]
    return f"{_sysfs(path)}/neuron_core{core}/stats/memory_usage/device_mem"


def _count_memory(folder: str, held_by_process: int) -> None:
    total = held_by_process + _read_number(f"{folder}/notifications/total")
    change = abs(total - _read_number(f"{folder}/total"))
    if change:
        _write_number(f"{folder}/total", total)
        _write_number(f"{folder}/present", change)


def _read_number(path: str) -> int:
    return int(_read(path) or 0)


def _write_number(path: str, number: int) -> None:
    if _read(path) == str(number):
        return
    draft = f"{path}.{os.getpid()}"
    try:
        with open(draft, "w") as file:
            file.write(f"{number}\n")
        os.replace(draft, path)
    except OSError:
        pass  # a container has the nodes and no sysfs


def _holders(path: str) -> list[int | None]:
    """The holder of each slot, as `_holder` gives it.

    A killed holder can't zero its memory counters, so this brings them up to date.
    """
    node = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(node, fcntl.LOCK_EX)
        holders = [_holder(node, slot) for slot in range(_slots(node))]
        for slot, pid in enumerate(holders):
            folder = _memory_folder(path, slot, len(holders))
            _count_memory(folder, _RUNTIME_BYTES if pid else 0)
        return holders
    finally:
        os.close(node)


def _holders_from(path: str, count: int) -> list[int | None]:
    """`count` slots from a device's first. They run on into the next devices, and then are free."""
    holders = _holders(path)
    stem = path.rstrip("0123456789")
    index = int(path.removeprefix(stem))
    while len(holders) < count:
        index += 1
        if not os.path.isfile(f"{stem}{index}"):
            break
        holders += _holders(f"{stem}{index}")
    holders += [None] * (count - len(holders))
    return holders[:count]


def ioctl(descriptor: int, request: int, argument: ctypes.Array[ctypes.c_char]) -> int:
    """The mark call, for a window that can't hold the request. Returns the errno."""
    if request != _MARK_EXT0 or len(argument) != 80:
        return errno.EINVAL
    wanted, first, last = struct.unpack_from("=3I", argument.raw)
    if first > last or last >= _MARK_TABLE_SIZE:
        argument[12:16] = struct.pack("=I", 0)  # type: ignore[call-overload]
        return errno.EINVAL
    window = _holders_from(os.readlink(f"/proc/self/fd/{descriptor}"), last + 1)[first:]
    longest = _longest_free_run(window)
    if longest >= wanted:
        return errno.ENOSYS  # a real driver would now reserve them
    argument[12:16] = struct.pack("=I", longest)  # type: ignore[call-overload]
    return errno.EBUSY


def _longest_free_run(holders: list[int | None]) -> int:
    longest = 0
    run = 0
    for pid in holders:
        if pid is None:
            run += 1
            longest = max(longest, run)
        else:
            run = 0
    return longest


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def neuron_ls(root: str, flags: list[str]) -> int:
    """Print what the tool prints, and return its exit code."""
    import json

    for flag in flags:
        if flag not in ("-j", "--json-output", "-a", "--show-all-procs"):
            print(f"unknown flag `{flag.lstrip('-')}'")
            return 1
    show_all = "-a" in flags or "--show-all-procs" in flags
    devices = []
    for index, path in _nodes(root).items():
        try:
            os.close(attach(path))
        except OSError as error:
            print(f"Failed to discover neuron devices: {error}", file=sys.stderr)
            return 1
        devices.append(_describe_device(root, index, _holders(path), show_all))

    if "-j" in flags or "--json-output" in flags:
        sys.stdout.write(json.dumps(devices))
        return 0
    for device in devices:
        pids = [process["pid"] for process in device["neuron_processes"]]
        print(f"device {device['neuron_device']}  cores {device['neuroncore_ids']}  pids {pids}")
    return 0


def _describe_device(
    root: str, index: int, holders: list[int | None], show_all: bool
) -> dict[str, Any]:
    physical = len(holders)
    lnc = _lnc(physical)
    count = physical // lnc
    links = _read(f"{root}/sys/class/neuron_device/neuron{index}/connected_devices")
    connected_to = None
    if links:
        connected_to = [int(link) for link in links.split(",")]
    device = {
        "instance_type": _read(f"{root}/sys/devices/virtual/dmi/id/product_name"),
        "neuron_device": index,
        "bdf": f"0000:{0x10 + index:02x}:1e.0",
        "numa_node": "-1",
        "connected_to": connected_to,
        "nc_count": count,
        "memory_size": {2: 32, 4: 8, 8: 96}[physical] << 30,
        "neuroncore_ids": list(range(index * count, (index + 1) * count)),
        "neuron_processes": _describe_processes(holders, show_all),
    }
    if physical == 8:
        device["logical_neuroncore_config"] = lnc
    return device


def _describe_processes(holders: list[int | None], show_all: bool) -> list[dict[str, Any]]:
    versions = {pid: "2.33.10" for pid in holders if pid}
    if show_all:
        versions[os.getpid()] = "NA"
    return [
        {
            "pid": pid,
            "command": _read(f"/proc/{pid}/cmdline").replace("\0", " ")[:60],
            "neuron_runtime_version": version,
        }
        for pid, version in versions.items()
    ]


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["ls"]:
        sys.exit(neuron_ls(arguments[1], arguments[2:]))
    elif len(arguments) == 2 and arguments[0] in ("reset", "fail-reset"):
        reset(arguments[1], fail=arguments[0] == "fail-reset")
    elif arguments == ["hold"]:
        print("holding", *claim(), flush=True)
        sys.stdin.read()
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])

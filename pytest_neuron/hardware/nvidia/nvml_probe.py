"""Makes every NVML call, in a process of its own, since a call on a sick GPU may never return.

It stands alone. Its argument is the path of `pynvml.py`, or of the simulator's stand-in. It reads
a question on each line and answers on one, in JSON. An answer that is a string is a complaint.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

_MOST_EVENTS_AT_ONCE = 64


class Gpu:
    """One GPU, and the Xids that it has had since this process began."""

    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml = nvml
        self.handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self.facts = {
            "uuid": nvml.nvmlDeviceGetUUID(self.handle),
            "name": nvml.nvmlDeviceGetName(self.handle),
            "minor": nvml.nvmlDeviceGetMinorNumber(self.handle),
            "bus": nvml.nvmlDeviceGetPciInfo(self.handle).busId,
            "mig": bool(self._if_supported(lambda: nvml.nvmlDeviceGetMigMode(self.handle)[0])),
        }
        numa_node = self._if_supported(lambda: nvml.nvmlDeviceGetNumaNodeId(self.handle))
        self._is_numa_node = numa_node is not None and numa_node >= 0
        self._xids: list[int] = []
        self._events = self._if_supported(self._subscribe)

    def _if_supported(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except self._nvml.NVMLError as error:
            if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return None

    def _subscribe(self) -> Any:
        nvml = self._nvml
        events = nvml.nvmlEventSetCreate()
        nvml.nvmlDeviceRegisterEvents(self.handle, nvml.nvmlEventTypeXidCriticalError, events)
        return events

    def is_linked_to(self, other: Gpu) -> bool:
        nvml = self._nvml
        with contextlib.suppress(nvml.NVMLError):
            link = nvml.NVML_P2P_CAPS_INDEX_NVLINK
            status = nvml.nvmlDeviceGetP2PStatus(self.handle, other.handle, link)
            return bool(status == nvml.NVML_P2P_STATUS_OK)
        return False

    def read(self) -> dict[str, Any]:
        """A source that this GPU lacks is under `absent`, and one that failed under `errors`."""
        nvml = self._nvml
        reading: dict[str, Any] = {"lost": False, "absent": {}, "errors": {}}
        sources = {"pids": self._pids, "memory": self._memory}
        if self._is_numa_node:
            del sources["memory"]
            reading["absent"]["memory"] = "it is a NUMA node, whose pages outlast their process"
        for source, read in sources.items():
            try:
                reading[source] = read()
            except nvml.NVMLError as error:
                reading["lost"] |= error.value == nvml.NVML_ERROR_GPU_IS_LOST
                lacks = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
                place = "absent" if error.value in lacks else "errors"
                reading[place][source] = f"NVML says: {error}"
        return reading | {"xids": self._all_xids(), "hears_xids": self._events is not None}

    def _pids(self) -> list[int]:
        listed = self._nvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
        return [process.pid for process in listed]

    def _memory(self) -> int:
        # Only the second version leaves out what the driver keeps for itself.
        memory = self._nvml.nvmlDeviceGetMemoryInfo(self.handle, self._nvml.nvmlMemory_v2)
        return int(memory.used)

    def _all_xids(self) -> list[int]:
        """Each answer repeats them, since one that comes late is thrown away."""
        # A time-out is the end of the queue.
        with contextlib.suppress(self._nvml.NVMLError):
            for _ in range(0 if self._events is None else _MOST_EVENTS_AT_ONCE):
                xid = self._nvml.nvmlEventSetWait(self._events, 0).eventData
                if xid not in self._xids:
                    self._xids.append(xid)
        return self._xids


class Host:
    """The GPUs that this process can reach, by NVML's index."""

    def __init__(self, nvml: Any) -> None:
        nvml.nvmlInit()
        self._version = nvml.nvmlSystemGetDriverVersion()
        self._gpus: dict[int, Gpu] = {}
        self._unreachable: dict[int, str] = {}
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                self._gpus[index] = Gpu(nvml, index)
            except nvml.NVMLError as error:
                self._unreachable[index] = f"NVML says: {error}"

    def survey(self) -> dict[str, Any]:
        gpus = []
        for index, gpu in self._gpus.items():
            others = [other for other in self._gpus.values() if other is not gpu]
            links = [other.facts["minor"] for other in others if gpu.is_linked_to(other)]
            gpus.append({"index": index, "links": sorted(links), **gpu.facts})
        return {"driver": self._version, "gpus": gpus, "unreachable": self._unreachable}

    def read(self, uuids: list[str]) -> dict[str, Any]:
        wanted = [gpu for gpu in self._gpus.values() if gpu.facts["uuid"] in uuids]
        return {gpu.facts["uuid"]: gpu.read() for gpu in wanted}


def main(library: str) -> None:
    folder, name = os.path.split(library)
    sys.path.append(folder)
    nvml = importlib.import_module(name.removesuffix(".py"))
    host = None
    for line in sys.stdin:
        question = json.loads(line)
        answer: object
        try:
            host = host or Host(nvml)
            answer = host.read(question["read"]) if "read" in question else host.survey()
        except nvml.NVMLError as error:
            answer = f"NVML says: {error}"
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

"""Where a host's files are: all that another process needs to reach the same host."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pytest_neuron.core.accelerators import ACCELERATORS, NEURON, Accelerator


@dataclass(frozen=True)
class HostPaths:
    """The folders of one real or simulated host."""

    root: Path
    state_dir: Path
    simulated: bool = False
    # A Python file that stands in for the driver: for its `ioctl`, or for NVML.
    ioctl: Path | None = None
    # A folder with one subfolder of programs for each server flavor.
    stand_ins: Path | None = None
    accelerator: Accelerator = NEURON

    @property
    def variables(self) -> dict[str, str]:
        """What a process needs in order to find this host's chips."""
        if self.simulated:
            return {"NEURON_SIM_ROOT": str(self.root)}
        return {}

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        # Other versions read this too, and know no such field.
        del fields["accelerator"]
        if self.accelerator != NEURON:
            fields["accelerator"] = self.accelerator.name
        for name, value in fields.items():
            if isinstance(value, Path):
                fields[name] = str(value)
        return fields

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> HostPaths:
        fields = dict(data)
        for name, value in data.items():
            if isinstance(value, str):
                fields[name] = Path(value)
        fields["accelerator"] = ACCELERATORS[data.get("accelerator", NEURON.name)]
        return cls(**fields)

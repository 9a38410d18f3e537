"""The values that cross the interfaces."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_neuron.core.accelerators import NEURON, Accelerator
from pytest_neuron.util.ranges import count, name_ids

Amount = int | tuple[int, ...]


@dataclass(frozen=True)
class Need:
    """A count or exact ids, of cores or of devices. With neither, one device."""

    cores: Amount | None = None
    devices: Amount | None = None
    lnc: int | None = None
    # A server's cores run collectives, which trn1 allows only at some sizes.
    server: bool = False
    # How many of a server's cores work together, when that is not all of them.
    group: int | None = None
    # False where nothing says that a server's cores work together, so that no size is refused.
    collective: bool = True
    # The need of a job that runs first on the same cores. The wider of the two counts.
    earlier: Need | None = None

    def __str__(self) -> str:
        return self.describe(NEURON)

    def describe(self, accelerator: Accelerator) -> str:
        noun = accelerator.core if self.cores else accelerator.device
        amount = self.cores or self.devices or 1
        text = count(amount, noun) if isinstance(amount, int) else name_ids(noun, amount)
        if self.lnc:
            text += f" at logical core size {self.lnc}"
        if self.earlier:
            text += f" ({self.earlier.describe(accelerator)} for its job)"
        return text


@dataclass(frozen=True)
class Constraints:
    """What a test's marker says of the hardware. It holds for every server that the test uses."""

    families: tuple[str, ...] = ()
    real: bool = False
    lnc: int | None = None

    def allows(self, instance_type: str) -> bool:
        """`trn1` includes a trn1n, and `trn1n` is only that."""
        name = instance_type.partition(".")[0]
        return not self.families or name in self.families or name[:4] in self.families

    def __str__(self) -> str:
        stated = []
        if self.families:
            stated.append(f"family={' or '.join(self.families)}")
        if self.real:
            stated.append("real=True")
        if self.lnc:
            stated.append(f"lnc={self.lnc}")
        return ", ".join(stated) or "no family, real or lnc"


def name_needs(needs: Sequence[Need], accelerator: Accelerator = NEURON) -> str:
    """Such as "3 x 2 cores and 8 cores"."""
    named = []
    for text, times in Counter(need.describe(accelerator) for need in needs).items():
        named += [f"{times} x {text}"] if times > 2 else [text] * times
    return " and ".join(named)


@dataclass(frozen=True)
class Process:
    """A process that has a device open."""

    pid: int
    command: str
    # False for a program that only opened the device, such as neuron-ls itself.
    uses_runtime: bool

    def __str__(self) -> str:
        # Only the program: its arguments may hold a token.
        program = self.command.split()[0] if self.command.strip() else ""
        return f"pid {self.pid} ({os.path.basename(program)})" if program else f"pid {self.pid}"


Verdict = Literal["free", "held", "unverified"]


def worst(verdicts: Iterable[str | None]) -> str | None:
    given = set(verdicts)
    return next((verdict for verdict in ("held", "unverified", "free") if verdict in given), None)


@dataclass(frozen=True)
class SourceReading:
    """What one source of evidence says."""

    source: str
    held: bool | None  # None: this source can't tell
    detail: str

    def __str__(self) -> str:
        return f"{self.source}: {self.detail}"


@dataclass(frozen=True)
class Release:
    """Whether a holder let go of its cores, with the evidence."""

    verdict: Verdict
    findings: tuple[SourceReading, ...]
    holders: tuple[Process, ...] = ()
    # Worth another look: a source timed out, or an untrusted mark of the holder's is still set.
    in_doubt: bool = False
    # What has put the device out of order. The verdict is then `held`, and waiting won't help.
    fault: str | None = None

    def explain(self) -> str:
        return "\n".join(f"  {finding}" for finding in self.findings)

    def held_by(self, finding: SourceReading) -> Release:
        """This release, overruled by a finding that the cores are held."""
        return Release("held", (finding, *self.findings), self.holders, fault=self.fault)

    def describe_held(self, who: str, where: str) -> str:
        if self.fault:
            return f"{who} had {where}, out of order after {self.fault}\n{self.explain()}"
        holders = ", ".join(map(str, self.holders)) or "a holder that the driver doesn't name"
        return f"{who} did not release {where}: still held by {holders}\n{self.explain()}"


@dataclass(frozen=True)
class Settlement:
    """How one holder's part of a lease ended."""

    # Its portion's tag; None for the test's own use of the cores.
    tag: str | None
    release: Release
    # For held cores the whole story, and otherwise who had which.
    text: str


@dataclass(frozen=True)
class Sighting:
    """What the driver has shown of a workload so far. None means that nothing tells."""

    took_its_cores: bool | None = None
    # The most of them that it was seen on.
    cores_taken: int | None = None
    # The names of other cores that it was seen on.
    strays: str | None = None


@dataclass(frozen=True)
class Observation:
    """The answer to one question about a server's cores. `holds` is None if nothing tells."""

    holds: bool | None
    detail: str


@dataclass(frozen=True)
class Placement:
    """Where a server is."""

    on_its_cores: Observation
    on_no_others: Observation

    @property
    def holds(self) -> bool | None:
        answers = (self.on_its_cores.holds, self.on_no_others.holds)
        if False in answers:
            return False
        if None in answers:
            return None
        return True

    def explain(self, accelerator: Accelerator = NEURON) -> str:
        own = f"its own {accelerator.core}s: {self.on_its_cores.detail}"
        return f"  {own}\n  others: {self.on_no_others.detail}"

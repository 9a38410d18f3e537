"""What the ledger holds, and its stored form."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from pytest_neuron.errors import LeaseError
from pytest_neuron.hardware.inventory import Want
from pytest_neuron.leasing.placement import Claim
from pytest_neuron.util.ranges import union

FORMAT = 1


class Damaged(ValueError):
    """A state file is cut short or garbled."""


@dataclass
class Owner:
    """A process that leases. Its pid is for people to read: anyone could have written it."""

    id: str
    run: str
    pid: int
    user: str
    uid: int
    pid_namespace: str = ""
    # Where it has started things: "process", or an engine's address.
    runtimes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.user}, pid {self.pid}"


@dataclass
class Block:
    """Cores that are out of use until they are seen free."""

    slots: int
    kind: str  # leaked, foreign, orphaned, or failed (its device is out of order)
    reason: str
    since: float
    # The holder's pids, and the memory in use before it, for the next look.
    pids: list[int] = field(default_factory=list)
    baseline: list[list[int]] = field(default_factory=list)
    # For an orphan: whose it is, and the tag of what must be stopped.
    owner: Owner | None = None
    tag: str = ""
    # What the last look found.
    note: str = ""

    def __str__(self) -> str:
        if self.note and self.kind not in ("foreign", "failed"):
            return f"{self.reason}: {self.note}"
        return self.reason


@dataclass
class LedgerState:
    """The whole ledger."""

    owners: dict[str, Owner] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    # The driver version with which the mark call was seen to work.
    trusted_marks: str | None = None

    @property
    def blocked(self) -> int:
        return union(block.slots for block in self.blocks)

    @property
    def leased(self) -> int:
        return union(claim.slots for claim in self.claims.values())

    @property
    def accounted_for(self) -> int:
        """Slots whose use explains a busy device. An outsider may be on all of it."""
        blocked = union(block.slots for block in self.blocks if block.kind != "foreign")
        return self.leased | blocked

    def claims_of(self, owner: str) -> list[Claim]:
        return [claim for claim in self.claims.values() if claim.owner == owner]

    def holder_of(self, claim: Claim) -> str:
        """Who has a claim, for people to read."""
        if claim.is_placeholder:
            return claim.label
        return f"{claim.label} ({self.owners[claim.owner]})"

    def next_ticket(self) -> int:
        return 1 + max((claim.ticket for claim in self.claims.values()), default=0)


def encode(state: LedgerState) -> bytes:
    body = _canonical(state)
    return b'{"format":%d,"checksum":%d,"state":%s}\n' % (FORMAT, zlib.crc32(body), body)


def decode(data: bytes, name: str) -> LedgerState:
    """Read the file called `name`. Raises `Damaged`, or `LeaseError` for a newer format."""
    try:
        document = json.loads(data)
        if document["format"] > FORMAT:
            raise LeaseError(
                f"{name} has format {document['format']}, and this pytest-neuron reads up to "
                f"{FORMAT}. A newer release shares this host: upgrade. The file was left untouched."
            )
        body = document["state"]
        # A flipped digit is still JSON, and would hand out a core twice.
        if zlib.crc32(_canonical(body)) != document["checksum"]:
            raise ValueError("wrong checksum")
        return LedgerState(
            {key: Owner(**owner) for key, owner in body["owners"].items()},
            {key: _claim(claim) for key, claim in body["claims"].items()},
            [_block(block) for block in body["blocks"]],
            body["trusted_marks"],
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Damaged(f"{name} is damaged ({error})") from None


def _canonical(value: object) -> bytes:
    return json.dumps(value, default=vars, sort_keys=True, separators=(",", ":")).encode()


def _claim(data: dict[str, Any]) -> Claim:
    data["wants"] = tuple(Want(**want) for want in data["wants"])
    data["granted"] = tuple(data["granted"])
    return Claim(**data)


def _block(data: dict[str, Any]) -> Block:
    if data["owner"]:
        data["owner"] = Owner(**data["owner"])
    return Block(**data)

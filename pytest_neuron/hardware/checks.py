"""One line of the doctor's findings, and those that are the same for any hardware."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pytest_neuron.hardware.inventory import Inventory

OK = "ok"
WARN = "warn"
FAIL = "FAIL"


@dataclass(frozen=True)
class Check:
    """What the doctor looked at, what it found, and how to mend that if it is not `OK`."""

    name: str
    status: str
    detail: str
    fix: str = ""


def check_links(inventory: Inventory) -> Check:
    """By the number in each device's node."""
    links = []
    for device in inventory.devices:
        if device.links:
            links.append(f"{device.minor}: {','.join(map(str, device.links))}")
    return Check("links", OK, "; ".join(links) or "none reported")


def check_sources(fixes: Mapping[str, str], silent: Mapping[str, str]) -> Iterator[Check]:
    """`fixes` has every source of evidence, and `silent` the reasons of those that don't work."""
    for source, fix in fixes.items():
        status = WARN if source in silent else OK
        yield Check(f"evidence from {source}", status, silent.get(source, "readable"), fix)
    if fixes.keys() <= silent.keys():
        fix = "Mend one; until then every release is unverified."
        yield Check("release check", FAIL, "no source of evidence works", fix)

"""Whether a spec, or a test's own code, is meant for the run's accelerator."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_neuron.core.accelerators import NEURON, Accelerator, accelerator_of
from pytest_neuron.core.values import Constraints, Need
from pytest_neuron.core.variables import GPUS_VARIABLE
from pytest_neuron.errors import InputError, OtherChip
from pytest_neuron.kinds.images import choose_image
from pytest_neuron.kinds.spec import Spec
from pytest_neuron.settings import Settings


def check_marker(needs: Sequence[Need], constraints: Constraints, ours: Accelerator) -> None:
    """Raise `OtherChip` unless a test's marker, and its own cores, suit the accelerator."""
    named = [accelerator_of(family) for family in constraints.families]
    if named and ours not in named:
        raise _needs(named[0], f"the test has {constraints}", ours)
    if ours == NEURON:
        return
    if constraints.lnc or any(need.lnc for need in needs):
        raise _needs(NEURON, "the test sets a logical core size", ours)
    if not named and not all(need.server for need in needs):
        raise _unmarked("the test", ours)


def check_spec(spec: Spec, constraints: Constraints, settings: Settings) -> None:
    """Raise `OtherChip` unless each part of a spec that needs cores suits the accelerator."""
    ours = settings.accelerator
    if spec.url:
        return
    for part in spec._parts():
        if not part._needs():
            continue
        known = part._accelerators()
        if known and ours not in known:
            raise _needs(known[0], f"{part} runs only there", ours)
        if ours == NEURON:
            continue
        image = choose_image(part, ours.name, settings.image).name or ""
        if NEURON.name in image.rpartition("/")[2]:
            raise _needs(NEURON, f"{part} has the image {image}", ours)
        if not (known or constraints.families):
            raise _unmarked(f"{part}", ours)
        if part.env.get(GPUS_VARIABLE):
            raise InputError(
                f"{part}: {GPUS_VARIABLE} comes from the lease; ask with cores=2, or cores='4-5'"
            )


def _needs(wanted: Accelerator, why: str, ours: Accelerator) -> OtherChip:
    return OtherChip(
        f"needs --neuron-accelerator={wanted.name}: {why}, and this run uses {ours.title}"
    )


def _unmarked(who: str, ours: Accelerator) -> OtherChip:
    return OtherChip(
        f"needs Neuron: {who} may call its runtime. If it can use {ours.core}s, mark the test "
        f'neuron(family="{ours.name}")'
    )

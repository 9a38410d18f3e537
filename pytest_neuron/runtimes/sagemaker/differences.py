"""How a hosted model differs from the container that its spec would start here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from pytest_neuron.probes.hosting import HostedModel
from pytest_neuron.util.redaction import masked


def differences(
    image: str | None, env: Mapping[str, str | None], models: Sequence[HostedModel]
) -> str:
    """A line for each difference, with no secret in it."""
    lines = []
    for model in models:
        if image and model.image and model.image != image:
            lines.append(f"image: {image} here, {model.image} there")
        lines += _of_variables(env, model.env)
    return "\n".join(dict.fromkeys(lines))


def _of_variables(here: Mapping[str, str | None], there: Mapping[str, str]) -> Iterator[str]:
    shown_here = masked(here)
    shown_there = masked(there)
    for name in sorted({*here, *there}):
        if here.get(name) != there.get(name):
            ours = _quoted(shown_here.get(name))
            theirs = _quoted(shown_there.get(name))
            yield f"{name}: {ours} here, {'another ' if ours == theirs else ''}{theirs} there"


def _quoted(value: str | None) -> str:
    if value is None:
        return "not set"
    return value or "empty"

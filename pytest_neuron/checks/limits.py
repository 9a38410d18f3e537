"""The limits that a server states: its length, its buckets and its batch size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_neuron.errors import NotOffered
from pytest_neuron.kinds import flags
from pytest_neuron.serving.server import Server


def length_of(server: Server) -> int | None:
    """The most tokens that it admits in a prompt and its answer together."""
    return _of_the_entry_or_least(server, _length_of)


def longest_prompt_of(server: Server) -> int | None:
    """TGI has a limit for the prompt alone."""
    return _of_the_entry_or_least(server, lambda one: _from_info(one, "max_input_tokens"))


def most_requests_of(server: Server) -> int | None:
    """TGI turns away the requests beyond this many."""
    return _from_info(server, "max_concurrent_requests")


def buckets_of(server: Server) -> list[int]:
    """The lengths for which it compiled a graph, as far as it shows them."""
    buckets = set()
    for member in server._servers():
        for name in ("prefill_buckets", "decode_buckets"):
            buckets.update(member.selected.get(name, ()))
    return sorted(buckets)


def batch_size_of(server: Server) -> int | None:
    """How many requests it runs at once. A group runs those of all its members."""
    return sum(_batch_size_of(member) or 0 for member in server._servers()) or None


def _of_the_entry_or_least(server: Server, read: Callable[[Server], int | None]) -> int | None:
    members = server._servers()
    entries = [member for member in members if member._kind is server._kind]
    stated = list(filter(None, map(read, entries))) or list(filter(None, map(read, members)))
    return min(stated, default=None)


def _length_of(server: Server) -> int | None:
    admitted, _ = server._kind.caps().get("sequence_length", (None, ""))
    return admitted or _from_card(server) or _stated(server, "sequence_length")


def _batch_size_of(server: Server) -> int | None:
    cap, _ = server._kind.caps().get("batch_size", (None, ""))
    size = _stated(server, "batch_size")
    if size is None:
        return None
    workers: int = server.selected.get("workers", 1)
    return min(size, cap or size) * workers


def _stated(server: Server, name: str) -> int | None:
    """What it selected, or else what it was asked for."""
    asked = server._kind.asked().get(name) or getattr(server.spec, name, None)
    return flags.number(server.selected.get(name) or asked)


def _from_card(server: Server) -> int | None:
    try:
        page = _page(server, "/v1/models")
    except NotOffered:
        return None
    match page:
        case {"data": [*cards]}:
            for card in cards:
                if isinstance(card, dict) and card.get("id") == server.model:
                    return flags.number(card.get("max_model_len"))
    return None


def _from_info(server: Server, key: str) -> int | None:
    info = _page(server, "/info") if server._supervisor.spec.kind == "tgi" else None
    return flags.number(info.get(key)) if isinstance(info, dict) else None


def _page(server: Server, path: str) -> Any:
    if server._kind.model_client.api is None:
        return None
    return server._kind.client.probe(path).json()

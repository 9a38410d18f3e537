"""How Dynamo's members find each other: through files in the group's folder."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_neuron.core.launch import Launch
from pytest_neuron.core.readiness import Failure, NotReady
from pytest_neuron.kinds import references
from pytest_neuron.probes.access import ServerAccess
from pytest_neuron.probes.client import Client
from pytest_neuron.probes.evidence import Reading, Source
from pytest_neuron.probes.replies.text import parse_facts

# The role of a worker that does both prefill and decode.
AGGREGATED = "aggregated"
ROLE_FLAG = "--disaggregation-mode"
SYSTEM_PORT = "DYN_SYSTEM_PORT"
_STORE = "DYN_FILE_KV"
_BACKEND = "DYN_DISCOVERY_BACKEND"
OWN_VARIABLES = (_BACKEND, _STORE, SYSTEM_PORT)
# Without these it looks for an address that other hosts could reach, which a container needs.
_ADDRESSES = (
    "DYN_TCP_RPC_HOST",
    "DYN_TCP_RESPONSE_STREAM_HOST",
    "DYN_EVENT_PLANE_HOST",
    "VLLM_HOST_IP",
    "VLLM_NIXL_SIDE_CHANNEL_HOST",
)
SERVES = re.compile(r"Registered endpoint '([^'.]+)\.([^'.]+)\.([^'.]+)'")
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_ENDPOINT_LABELS = ("dynamo_namespace", "dynamo_component", "dynamo_endpoint")
_CARD_KEYS = {"batch_size": "max_num_seqs", "sequence_length": "context_length"}
_ONLY_IN_THE_MOCKER = "output_replay_consumer"


def join(launch: Launch) -> None:
    """Give a member the group's store. A front end serves every worker in its store."""
    launch.env[_BACKEND] = "file"
    launch.env[_STORE] = f"{references.SHARED}/dynamo"
    launch.env.setdefault("DYN_SYSTEM_HOST", launch.listen_on)
    if launch.image is None:
        for name in _ADDRESSES:
            launch.env.setdefault(name, launch.listen_on)


@dataclass(frozen=True)
class Card:
    """What a worker registers once its engine is built."""

    name: str
    source: str | None
    role: str
    settings: Reading
    is_mocker: bool


class Registration:
    """Finds one worker's card. The front end's own metrics have one number for all workers."""

    def __init__(self, role: str, launch: Launch, access: ServerAccess, client: Client) -> None:
        self._role = role
        self._launch = launch
        self._access = access
        self._client = client
        # The last that was read. A worker takes its card away when it stops.
        self.card: Card | None = None

    def check(self) -> NotReady | None:
        """Why the worker is not registered now. Its /health may say 503 while it serves."""
        metrics = self._client.probe("/metrics")
        if not metrics.is_success:
            return NotReady(metrics.describe("/metrics"))
        cards = map(self._read_card, self._keys_in(metrics.text))
        card = next(filter(None, cards), None)
        if card is None:
            remedy = "If it has, check that it is Dynamo 1.6, and that DYN_LOG is info."
            return NotReady("it has not registered a model with Dynamo", remedy=remedy)
        if card.role != self._role:
            raise Failure(
                f"registered as {card.role}, and not as {self._role}",
                cause="invalid-arguments",
                evidence=f"its card has worker_type {card.role!r}; check its {ROLE_FLAG}",
            )
        self.card = card
        return None

    def _keys_in(self, metrics: str) -> list[str]:
        """The store's key for each endpoint that the worker's metrics name."""
        # A label has `_` for a name's `-`. The log, unless it is silenced, has the name itself.
        logged = ["/".join(found.groups()) for found in self._access.log.find_all(SERVES)]
        spellings = {endpoint.replace("-", "_"): endpoint for endpoint in logged}
        keys = set()
        for line in metrics.splitlines():
            labels = dict(_LABEL.findall(line))
            if labels.keys() >= {*_ENDPOINT_LABELS, "worker_id"}:
                endpoint = "/".join(labels[name] for name in _ENDPOINT_LABELS)
                keys.add(f"{spellings.get(endpoint, endpoint)}/{labels['worker_id']}")
        return sorted(keys)

    def _read_card(self, key: str) -> Card | None:
        store = self._launch.variable(_STORE)
        data = self._access.workload.read_file(f"{store}/v1/mdc/{_file_name(key)}")
        return parse_card(data or b"")

    def settings(self) -> Reading:
        return self.card.settings if self.card else {}

    def source(self) -> Source:
        return Source("the card that it registered with Dynamo", tuple(_CARD_KEYS), self.settings)


def parse_card(data: bytes) -> Card | None:
    """Read a worker's card; None unless it is whole."""
    try:
        card = parse_facts(data.decode(errors="replace"))["card_json"]
        settings: Reading = {}
        for name, key in _CARD_KEYS.items():
            value = card["runtime_config"].get(key)
            if value:
                settings[name] = (value, f"runtime_config.{key} = {value}")
        is_mocker = _ONLY_IN_THE_MOCKER in (card["runtime_config"].get("runtime_data") or ())
        source = card.get("source_path")
        return Card(card["display_name"], source, card["worker_type"], settings, is_mocker)
    except (TypeError, LookupError, AttributeError):
        return None


def _file_name(key: str) -> str:
    """Quote a name as the store does, which leaves only letters and digits."""
    return re.sub("[^A-Za-z0-9]", lambda found: f"%{ord(found[0]):02X}", key)

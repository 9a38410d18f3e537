"""The init container in which a member of a group waits for its start.

A pod at its gate already has its node, its cores and its address. So every member can be given the
addresses of all the others, in its /etc/hosts, before any of them runs.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

from pytest_neuron.core.readiness import Failure, Reason
from pytest_neuron.runtimes.kubernetes import troubles
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.manifest import PodManifest
from pytest_neuron.runtimes.kubernetes.watch import PodState

GATE = "pytest-neuron-gate"
_FOLDER = "/tmp/pytest-neuron-gate"
_WAIT = f"until [ -e {_FOLDER}/open ]; do sleep 0.2; done"
# The kubelet's own lines follow, with the template's hostAliases.
_OPEN = f'{{ printf %s "$1"; cat /etc/hosts; }} > {_FOLDER}/hosts && : > {_FOLDER}/open'
# In place, so that no look-up meets an empty file.
_REWRITE = 'printf %s "$1" 1<> /etc/hosts'
_LONGEST_LAG_OF_AN_EXIT = 30.0
_NOT_TOLD = "could not be told the other members' addresses"


def add_gate(manifest: PodManifest) -> None:
    main = manifest.container
    volume = manifest.add_volume(emptyDir={})
    gate = {
        "name": GATE,
        "command": ["sh", "-c", _WAIT],
        "volumeMounts": [{"name": volume, "mountPath": _FOLDER}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # A quota or a policy may demand them. They add nothing, since the two never run together.
        "resources": {
            kind: {name: amount for name, amount in amounts.items() if "/" not in name}
            for kind, amounts in main.get("resources", {}).items()
            if kind in ("requests", "limits")
        },
    }
    for key in ("image", "imagePullPolicy", "securityContext"):
        if key in main:
            gate[key] = copy.deepcopy(main[key])
    manifest.spec.setdefault("initContainers", []).insert(0, gate)
    manifest.mount(volume, "/etc/hosts", subPath="hosts")


def is_at_gate(state: PodState) -> bool:
    return GATE in state.init_containers("running") and not state.has_ended


def has_passed_gate(state: PodState) -> bool:
    return GATE in state.init_containers("terminated")


def hosts_text(entries: Iterable[tuple[str, Sequence[str], bool]]) -> str:
    """Each entry is an address, its names, and whether they still lead there.

    The text's length doesn't depend on the last, so that one text can overwrite another.
    """
    lines = []
    for address, names, is_live in entries:
        mark = " " if is_live else "#"
        lines.append(f"{mark}{address} {' '.join(names)}\n")
    return "".join(lines)


def open_gate(cluster: Cluster, pod: str, hosts: str) -> None:
    """Let the pod go on, with these lines in its /etc/hosts. May raise `Failure`."""

    def has_left(timeout: float = 0) -> bool:
        return cluster.watch.wait(pod, lambda state: not is_at_gate(state), timeout)

    command = ["sh", "-c", _OPEN, "sh", hosts]
    try:
        problem = cluster.connection.run(pod, command, is_moot=has_left, container=GATE).problem
    except ClusterError as error:
        raise troubles.failure_after(error, _NOT_TOLD) from None
    # The gate may end before the answer has left it.
    if problem and not has_left(_LONGEST_LAG_OF_AN_EXIT):
        remedy = "Check that its image has cat, and that `pytest-neuron doctor` passes."
        raise Failure(_NOT_TOLD, Reason.NOT_STARTED, evidence=problem, remedy=remedy)


def rewrite_hosts(cluster: Cluster, pod: str, hosts: str) -> None:
    """Replace the lines that a running pod was given."""
    cluster.shell(pod, _REWRITE, hosts, patience=0)

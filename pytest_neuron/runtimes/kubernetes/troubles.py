"""The causes that the cluster knows of, in its own words."""

from __future__ import annotations

import re

from pytest_neuron.core.readiness import Failure, Reason
from pytest_neuron.core.runtime import Exit
from pytest_neuron.diagnosis.causes import CONFIGURATION, INFRASTRUCTURE
from pytest_neuron.runtimes.kubernetes.connection import ClusterError
from pytest_neuron.runtimes.kubernetes.watch import PodState

# Each cause's category, and its remedy.
CAUSES = {
    "unschedulable": (
        INFRASTRUCTURE,
        "Add a node that fits, or change the template's nodeSelector, tolerations or "
        "schedulerName. To wait longer for room, raise --neuron-lease-timeout. If the nodes are "
        "idle, run `pytest-neuron doctor`: pods may be asking the device plugin where DRA is used.",
    ),
    "cores-deadlocked": (
        CONFIGURATION,
        "Those cores are held by workers that wait for more. Give the fixtures a narrower scope, "
        "stop their servers sooner, or use fewer workers.",
    ),
    "image-pull-failed": (
        INFRASTRUCTURE,
        "Check the image's name, and that the node may pull it. For a private registry, put "
        "imagePullSecrets in the template.",
    ),
    "pod-not-created": (
        CONFIGURATION,
        "Check the volumes, Secrets, ConfigMaps and init containers that the template names.",
    ),
    "admission-refused": (
        INFRASTRUCTURE,
        "The node would not take the pod. Read the log of its DRA driver or device plugin. For "
        "several cores, the plugin may need the scheduler extension: put its schedulerName in the "
        "template.",
    ),
    "evicted": (
        INFRASTRUCTURE,
        "The cluster took the pod away. Keep the node from being drained or consolidated, and "
        "request enough memory and storage in the template.",
    ),
    "quota-exceeded": (
        CONFIGURATION,
        "Raise the namespace's ResourceQuota, or ask for less in the spec or the template.",
    ),
    "cluster-unavailable": (
        INFRASTRUCTURE,
        "The fault is in the cluster or on the way to it, and not in the server. Run again.",
    ),
    "cores-double-booked": (
        INFRASTRUCTURE,
        "The cluster gave one core to two live pods; nothing has leaked. Check the device plugin "
        "and the scheduler extension. Without the extension, don't mix cores= and devices=.",
    ),
}
# Our own reasons, for a pod that the cluster would not even create.
OVER_QUOTA = "ExceededQuota"
REFUSED = "Refused"
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
# The kubelet pulls again after these. Before 1.32, its back-off does not say why it failed.
_PASSING_PULL = re.compile(
    r"toomanyrequests|Too Many Requests|QPS exceeded|i/o timeout|handshake timeout|unexpected EOF"
    r"|deadline exceeded|connection reset|\b50[0234] (Internal|Bad|Service|Gateway)"
    r'|Back-off pulling image "[^"]*"$'
)
_CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError")
# The API server or the node's disk was slow, and the kubelet tries again.
_PASSING_CREATE = re.compile(r"failed to sync \w+ cache|deadline exceeded|failed to reserve")
# The kubelet's invention, for a container that it never started or can't find.
_NO_EXIT = "ContainerStatusUnknown"


def failure_of(
    cause: str, text: str, evidence: str, reason: Reason = Reason.NOT_STARTED
) -> Failure:
    category, remedy = CAUSES[cause]
    return Failure(text, reason, cause, evidence, remedy, category)


def words_of(details: dict[str, str]) -> str:
    """What a condition, a state or an event says."""
    return ": ".join(filter(None, (details.get("reason"), details.get("message"))))


def failure_after(error: ClusterError, text: str) -> Failure:
    """Word a call that was refused, or whose retries ran out."""
    if not error.is_passing:
        remedy = error.way_out or "Change the spec or the pod template to suit the cluster."
        return Failure(f"{text}: {error.problem}", Reason.NOT_STARTED, remedy=remedy)
    failure = failure_of("cluster-unavailable", text, error.problem)
    failure.remedy = error.way_out or failure.remedy
    return failure


def _waiting(state: PodState) -> list[dict[str, str]]:
    return [*state.init_containers("waiting").values(), state.container("waiting") or {}]


def _words_for(state: PodState, reasons: tuple[str, ...]) -> str | None:
    failed = [one for one in _waiting(state) if one.get("reason") in reasons]
    return words_of(failed[0]) if failed else None


def failed_pull(state: PodState) -> str | None:
    """The kubelet's words, if its latest pull for the pod has failed."""
    return _words_for(state, _PULL_FAILURES)


def failed_create(state: PodState) -> str | None:
    """The kubelet's words, if its latest try to create a container of the pod has failed."""
    return _words_for(state, _CREATE_FAILURES)


def why_it_cannot_start(state: PodState) -> Failure | None:
    """A cause that will not pass by itself."""
    scheduled = state.condition("PodScheduled") or {}
    if scheduled.get("reason") == OVER_QUOTA:
        return failure_of("quota-exceeded", "is over the namespace's quota", scheduled["message"])
    if scheduled.get("reason") == REFUSED:
        return failure_of("pod-not-created", "could not be created", scheduled["message"])
    pull = failed_pull(state)
    if pull and not _PASSING_PULL.search(pull):
        return failure_of("image-pull-failed", "could not get its image", pull)
    create = failed_create(state)
    if create and not _PASSING_CREATE.search(create):
        return failure_of("pod-not-created", "could not be created", create)
    return None


def exit_of(state: PodState, is_our_doing: bool, lapse: ClusterError | None) -> Exit:
    """How a pod ended. `lapse` is why its owner got no heartbeat in time, if it did not."""
    ended = state.container("terminated") or {}
    code = None if ended.get("reason") == _NO_EXIT else ended.get("exitCode")
    is_out_of_memory = ended.get("reason") == "OOMKilled"
    failure = None if is_our_doing else _why_it_ended(state, is_out_of_memory, lapse)
    return Exit(code, is_out_of_memory, failure)


def _removal_after(lapse: ClusterError) -> Failure:
    text = "was removed by the cluster, which had stopped hearing from this run"
    failure = failure_of("cluster-unavailable", text, lapse.problem, Reason.GAVE_UP)
    failure.remedy = lapse.way_out or failure.remedy
    return failure


def _why_it_ended(
    state: PodState, is_out_of_memory: bool, lapse: ClusterError | None
) -> Failure | None:
    status = state.status
    disruption = state.condition("DisruptionTarget")
    if status.get("reason") == "Evicted":
        return failure_of("evicted", "was evicted", words_of(status), Reason.GAVE_UP)
    if disruption and disruption["status"] == "True":
        return failure_of("evicted", "was evicted", words_of(disruption), Reason.GAVE_UP)
    if status.get("reason") == "DeadlineExceeded":
        return Failure(f"was ended by the cluster ({words_of(status)})")
    if status.get("reason"):
        return failure_of("admission-refused", f"was refused by {state.node}", words_of(status))
    if is_out_of_memory:
        limits = state.pod["spec"]["containers"][0]["resources"].get("limits", {})
        evidence = f"OOMKilled, with a memory limit of {limits.get('memory', 'the whole node')}"
        if "memory limit" in state.annotations.get("kubernetes.io/limit-ranger", ""):
            evidence += ", which is the default of the namespace's LimitRange"
        return Failure("was killed for memory", Reason.EXITED, "host-out-of-memory", evidence)
    if state.is_gone or state.is_being_deleted:
        if lapse:
            return _removal_after(lapse)
        evidence = f"pod {state.name} was deleted, and not by the plugin"
        return failure_of("evicted", "was removed from outside", evidence, Reason.GAVE_UP)
    for name, ended in state.init_containers("terminated").items():
        if ended["exitCode"] and not state.has_run:
            evidence = f"init container {name} exited with {ended['exitCode']} ({words_of(ended)})"
            return failure_of("pod-not-created", "could not be created", evidence)
    return None

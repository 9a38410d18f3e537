"""Builds a pod's manifest from the template."""

from __future__ import annotations

import base64
import copy
from collections.abc import Sequence

from pytest_neuron.core.variables import LNC_VARIABLE
from pytest_neuron.runtimes.kubernetes.cluster import Cluster
from pytest_neuron.runtimes.kubernetes.connection import Object
from pytest_neuron.runtimes.kubernetes.families import INSTANCE_TYPE, labels_of
from pytest_neuron.runtimes.kubernetes.mechanisms import Request
from pytest_neuron.runtimes.kubernetes.mechanisms.base import Wording
from pytest_neuron.runtimes.kubernetes.pool import Pool
from pytest_neuron.runtimes.kubernetes.watch import ROLE_LABEL

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
# Each autoscaler's sign for a pod that must not be moved.
_DO_NOT_MOVE = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
# What the plugin's own pods ask for.
_LITTLE = {"cpu": "250m", "memory": "256Mi", "ephemeral-storage": "256Mi"}
_GRACE_OF_AN_ORPHAN = 30


def literal(text: str) -> str:
    """Escape a text, since Kubernetes would replace `$(NAME)` in it, and `$$` by `$`."""
    return text.replace("$", "$$")


class PodManifest:
    """One pod, and the objects that it needs."""

    def __init__(self, cluster: Cluster, role: str, image: str, pool: Pool) -> None:
        self.name = cluster.new_name(role)
        self.pod = cluster.template.pod()
        self.spec: Object = self.pod["spec"]
        self.container: Object = self.spec["containers"][0]
        self.secret: dict[str, bytes] = {}
        # Those that ask for its devices, by their resource.
        self.objects: dict[str, Object] = {}
        self._mechanism = pool.mechanism
        metadata = self.pod["metadata"]
        metadata["name"] = self.name
        metadata["labels"][ROLE_LABEL] = role
        metadata["annotations"] = _DO_NOT_MOVE | metadata["annotations"]
        self.container["image"] = image
        # The first failure and its log must survive.
        self.spec["restartPolicy"] = "Never"
        # Pid 1 ignores SIGTERM unless it has a handler, and servers set theirs late.
        self.spec["shareProcessNamespace"] = True
        for container in self.spec.get("initContainers", ()):
            container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
        # It counts only after the run has died, since each stop names its own.
        self.spec["terminationGracePeriodSeconds"] = _GRACE_OF_AN_ORPHAN
        # A Service called vllm would set VLLM_PORT.
        self.spec.setdefault("enableServiceLinks", False)
        self.spec.setdefault("automountServiceAccountToken", "serviceAccountName" in self.spec)
        # EKS adds this only to a pod that asks for whole devices.
        taint = {"key": cluster.nodes.taint, "operator": "Exists", "effect": "NoSchedule"}
        self.spec.setdefault("tolerations", []).append(taint)
        self._keep_to(pool)
        self._without_devices = cluster.nodes.without_devices
        self.hide_devices()

    def hide_devices(self) -> None:
        """Keep from each container the devices that its image or its variables would get it."""
        for container in (self.container, *self.spec.get("initContainers", ())):
            for name, value in self._without_devices.items():
                others = [one for one in container.get("env", ()) if one["name"] != name]
                container["env"] = [*others, {"name": name, "value": value}]

    def _keep_to(self, pool: Pool) -> None:
        if pool.instance_types:
            self._require("matchExpressions", INSTANCE_TYPE, labels_of(pool.instance_types))
        for label, operator, values in pool.rules:
            self._require("matchExpressions", label, values, operator)
        for node in pool.avoided:
            self._require("matchFields", "metadata.name", [node], "NotIn")
        if pool.likely_types:
            rule = {"key": INSTANCE_TYPE, "operator": "In", "values": labels_of(pool.likely_types)}
            preference = {"weight": 100, "preference": {"matchExpressions": [rule]}}
            self._node_affinity().setdefault(_PREFERRED, []).append(preference)
        # The cluster counts cores of this size, and the runtime assumes 2.
        if pool.lnc == 1:
            self.set_variable(LNC_VARIABLE, "1")

    def pin_to(self, node: str) -> None:
        """Require a node. With `nodeName` a pod would fail where it should wait."""
        self._require("matchFields", "metadata.name", [node])

    def _node_affinity(self) -> Object:
        affinity: Object = self.spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        return affinity

    def _require(self, kind: str, key: str, values: Sequence[str], operator: str = "In") -> None:
        required = self._node_affinity().setdefault(_REQUIRED, {})
        terms = required.setdefault("nodeSelectorTerms", [{}])
        rule = {"key": key, "operator": operator, "values": list(values)}
        # Terms are alternatives, so each of the template's gets the rule.
        for term in terms:
            term.setdefault(kind, []).append(copy.deepcopy(rule))

    def ask_for(self, request: Request) -> None:
        """Ask for devices or cores. It comes after `run`, which drops what a server asks for."""
        # A pod's own value would override the device plugin's.
        for name in self._without_devices:
            self.unset_variable(name)
        self.add(self._mechanism.word(request, self.name))

    def add(self, wording: Wording) -> None:
        for resource, amount in wording.limits.items():
            self.limit(resource, amount)
        for claim in wording.claims:
            self.spec.setdefault("resourceClaims", []).append(claim)
            resources = self.container.setdefault("resources", {})
            resources.setdefault("claims", []).append({"name": claim["name"]})
        self.objects |= wording.objects

    def drop_volumes(self) -> None:
        self.container.pop("volumeMounts", None)
        self.spec.pop("volumes", None)

    def limit(self, resource: str, amount: object) -> None:
        limits = self.container.setdefault("resources", {}).setdefault("limits", {})
        limits[resource] = str(amount)

    def run(self, command: Sequence[str]) -> None:
        """Make it one of the plugin's own short pods, which needs little of what a server does."""
        self.container["command"] = [literal(word) for word in command]
        # A quota or a policy may demand each amount that the template states.
        for amounts in self.container.get("resources", {}).values():
            stated = {name: _LITTLE[name] for name in amounts if name in _LITTLE}
            amounts.clear()
            amounts.update(stated)
        for key in ("envFrom", "lifecycle", "livenessProbe", "startupProbe"):
            self.container.pop(key, None)
        self.container["env"] = [one for one in self.container.get("env", ()) if "value" in one]
        self.spec.pop("initContainers", None)

    def set_variable(self, name: str, value: str, is_secret: bool = False) -> None:
        variable: Object = {"name": name, "value": literal(value)}
        if is_secret:
            reference = {"name": self.name, "key": self.keep_secret(value.encode())}
            variable = {"name": name, "valueFrom": {"secretKeyRef": reference}}
        self.unset_variable(name)
        self.container["env"].append(variable)

    def unset_variable(self, name: str) -> None:
        variables = self.container.get("env", ())
        self.container["env"] = [one for one in variables if one["name"] != name]

    def keep_secret(self, data: bytes) -> str:
        """Returns its key."""
        key = f"item-{len(self.secret)}"
        self.secret[key] = data
        return key

    def add_volume(self, **source: object) -> str:
        """Returns its name."""
        volumes = self.spec.setdefault("volumes", [])
        name = f"pytest-neuron-{len(volumes)}"
        volumes.append({"name": name, **source})
        return name

    def mount(self, volume: str, target: str, **options: object) -> None:
        mounts = self.container.setdefault("volumeMounts", [])
        mounts.append({"name": volume, "mountPath": target, **options})

    def submit(self, cluster: Cluster) -> None:
        self.submit_objects(cluster)
        cluster.create_pod(self.pod)

    def submit_objects(self, cluster: Cluster) -> None:
        """Make what must be there before the pod."""
        if self.secret:
            data = {key: base64.b64encode(value).decode() for key, value in self.secret.items()}
            secret = {"metadata": {"name": self.name}, "data": data, "immutable": True}
            cluster.create("secrets", secret)
        for resource, body in self.objects.items():
            cluster.create(resource, copy.deepcopy(body))

"""What only groups of pods need of the test cluster: a volume, and a second node."""

import contextlib
import copy
import shlex
import subprocess

from pytest_neuron.runtimes.kubernetes.families import INSTANCE_TYPE
from pytest_neuron.runtimes.kubernetes.watch import PodState
from support.cluster import _PLUGIN
from support.images import CHECKOUT
from support.waiting import eventually

_CLAIM = "shared"
_VIEWER = "volume-viewer"
# The template's entry for it.
SHARED = {"name": "shared", "persistentVolumeClaim": {"claimName": _CLAIM}}


class Volume:
    """A claim on the folder that every node has, and a pod that looks into it."""

    def __init__(self, cluster):
        self._admin = admin = cluster.admin
        size = {"storage": "1Gi"}
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        folder = {"path": "/mnt/volume", "type": "DirectoryOrCreate"}
        volume = common | {"capacity": size, "hostPath": folder}
        claim = common | {"resources": {"requests": size}, "volumeName": _CLAIM}
        container = {
            "name": "main",
            "image": cluster.bare,
            "command": ["sleep", "86400"],
            "volumeMounts": [{"name": "shared", "mountPath": "/volume"}],
        }
        viewer = {"containers": [container], "volumes": [SHARED], "nodeName": cluster.node}
        for path, name, spec in (
            ("/api/v1/persistentvolumes", _CLAIM, volume),
            (admin.path("persistentvolumeclaims"), _CLAIM, claim),
            (admin.path("pods"), _VIEWER, viewer),
        ):
            cluster._ensure(path, {"metadata": {"name": name}, "spec": spec})
        eventually(lambda: PodState(admin.call("GET", admin.path("pods", _VIEWER))).is_running, 120)

    def folders(self):
        """Those that the plugin has on it."""
        script = "cd /volume/pytest-neuron || exit 0; ls -A"
        output = self._admin.run(_VIEWER, ["sh", "-c", script])
        assert output.problem is None
        return output.data.decode().split()


@contextlib.contextmanager
def second_node(cluster, join_command, images):
    """Yields the name of a node that has one device. Both nodes then have these images."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(shlex.split(join_command), cwd=CHECKOUT, text=True, **pipes) as joined:
        name = joined.stdout.readline().strip()
        assert name
        second = copy.copy(cluster)
        second.node = name
        second.patch_node({"metadata": {"labels": {INSTANCE_TYPE: "inf2.xlarge"}}})
        _start_device_plugin(second)
        for image in images:
            second.load(image)
        eventually(lambda: second.healthy_cores() == 2, 120)
        yield name
    assert joined.returncode == 0


def _start_device_plugin(cluster):
    """As on the first node, but with one device."""
    pods = cluster.admin.path("pods")
    spec = cluster.admin.call("GET", f"{pods}/{_PLUGIN}")["spec"] | {"nodeName": cluster.node}
    (container,) = spec["containers"]
    container["command"][-1] = "1"
    cluster.load(container["image"])
    cluster.admin.call("POST", pods, {"metadata": {"name": f"{_PLUGIN}-2"}, "spec": spec})

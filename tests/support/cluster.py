"""A cluster for the tests: its images, its stand-ins, and a namespace to run in."""

import contextlib
import functools
import os
import shlex
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import yaml

from pytest_neuron.runtimes.kubernetes.connection import ClusterError, Connection
from pytest_neuron.runtimes.kubernetes.families import INSTANCE_TYPE
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import CORES
from pytest_neuron.runtimes.kubernetes.nodes import SIMULATED
from pytest_neuron.runtimes.kubernetes.watch import PodState
from pytest_neuron.simulator import chip
from support.images import CHECKOUT
from support.waiting import eventually

# With the Role and nothing more, and with leave to read the nodes too.
LIMITED = "limited"
WITH_NODES = "with-nodes"
NAMESPACE = "pytest-neuron-tests"
CORES_IN_ALL = 4
_PLUGIN = "stand-in-device-plugin"
# The nodes that the stand-in DRA driver can play: the usual two devices, or a grid of sixteen.
SMALL = "inf2.24xlarge"
GRID = "trn2.48xlarge"
_DRIVER = "stand-in-dra-driver"
_DRA = "/apis/resource.k8s.io/v1"
_STATE = "/var/lib/neuron-sim"
_UNUSED = ("site-packages", "test", "config-", "idlelib", "ensurepip")
_RBAC = "/apis/rbac.authorization.k8s.io/v1"


class TestCluster:
    """Only its set-up has an administrator's rights."""

    __test__ = False

    def __init__(self, context, load_command, images, folder):
        # The client keeps its certificates in temporary files, which must outlast the first test.
        with mock.patch("tempfile.tempdir", str(folder)):
            self.admin = Connection(context, NAMESPACE)
        self.kubeconfig = folder / "kubeconfig"
        self._load_command = load_command
        self._images = images
        self.node = self.admin.call("GET", "/api/v1/nodes")["items"][0]["metadata"]["name"]

    def set_up(self):
        self._ensure("/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
        self._grant_rights()
        self._write_kubeconfig()
        self._start_device_plugin()

    def _ensure(self, path, body):
        try:
            self.admin.call("POST", path, body)
        except ClusterError as error:
            if error.status != 409:
                raise

    def _grant_rights(self):
        documents = yaml.safe_load_all((CHECKOUT / "ci/kubernetes-role.yaml").read_text())
        role, account, binding = documents
        with_nodes = {"kind": "ServiceAccount", "name": WITH_NODES, "namespace": NAMESPACE}
        binding["subjects"].append(with_nodes)
        self._ensure(f"{_RBAC}/namespaces/{NAMESPACE}/roles", role)
        self._ensure(f"{_RBAC}/namespaces/{NAMESPACE}/rolebindings", binding)
        self._ensure(self.admin.path("serviceaccounts"), account)
        self._ensure(self.admin.path("serviceaccounts"), {"metadata": {"name": WITH_NODES}})
        self._ensure(self.admin.path("serviceaccounts"), {"metadata": {"name": "default"}})
        documents = yaml.safe_load_all((CHECKOUT / "ci/kubernetes-nodes-role.yaml").read_text())
        role, binding = documents
        self._ensure(f"{_RBAC}/clusterroles", role)
        self._ensure(f"{_RBAC}/clusterrolebindings", binding | {"subjects": [with_nodes]})

    def _write_kubeconfig(self):
        theirs = self.admin._client.configuration
        cluster = {"server": theirs.host, "certificate-authority": theirs.ssl_ca_cert}
        config = {"clusters": [{"name": "it", "cluster": cluster}], "users": [], "contexts": []}
        for context, account in ((LIMITED, "pytest-neuron"), (WITH_NODES, WITH_NODES)):
            path = self.admin.path("serviceaccounts", account, "token")
            request = {"spec": {"audiences": [], "expirationSeconds": 7200}}
            token = self.admin.call("POST", path, request)["status"]["token"]
            config["users"].append({"name": context, "user": {"token": token}})
            joined = {"cluster": "it", "user": context}
            config["contexts"].append({"name": context, "context": joined})
        self.kubeconfig.write_text(yaml.safe_dump(config))

    # Images.

    @functools.cache  # noqa: B019
    def load(self, image):
        """Copy an image from the Docker engine to the node. Returns its name."""
        node = self.admin.call("GET", f"/api/v1/nodes/{self.node}")
        # The kubelet gives null for the names of an image that has none yet.
        present = [name for one in node["status"].get("images", ()) for name in one["names"] or ()]
        if not any(name.endswith(image) for name in present):
            command = shlex.split(self._load_command)
            with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=CHECKOUT) as loader:
                loader.stdin.writelines(self._images.client.api.get_image(image))
            assert loader.returncode == 0
        return image

    @property
    def bare(self):
        """A shell, Python and the simulated runtime."""
        return self.load(self._images.bare)

    @property
    def vllm(self):
        return self.load(self._images.imitation("nxdi"))

    # The stand-in.

    @functools.cached_property
    def _stand_ins(self):
        python = os.path.realpath(sys.executable)
        grpc = Path(find_spec("grpc").origin).parent
        library = Path(sysconfig.get_path("stdlib"))
        needed = [path for path in library.iterdir() if not path.name.startswith(_UNUSED)]
        needed += library.parent.glob("libpython*.so*")
        needed += [grpc, grpc.with_name("typing_extensions.py")]
        base = self._images._import(sorted(map(str, needed)), [python], sys.version)
        sources = [*sorted(CHECKOUT.glob("ci/cluster/*.py")), Path(chip.__file__)]
        files = {f"/plugin/{source.name}": source.read_text() for source in sources}
        env = {"PYTHONPATH": str(grpc.parent), "PATH": "/usr/bin"}
        return self._images.derive(base, files, env)

    def _start_device_plugin(self):
        command = ["/plugin/device_plugin.py", str(CORES_IN_ALL // 2)]
        self._start_stand_in(_PLUGIN, command, sockets="/var/lib/kubelet/device-plugins")

    def _start_dra_driver(self):
        rule = {"apiGroups": ["resource.k8s.io"], "resources": ["*"], "verbs": ["*"]}
        named = {"metadata": {"name": _DRIVER}}
        self._ensure(f"{_RBAC}/clusterroles", named | {"rules": [rule]})
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": _DRIVER},
            "subjects": [{"kind": "ServiceAccount", "name": _DRIVER, "namespace": NAMESPACE}],
        }
        self._ensure(f"{_RBAC}/clusterrolebindings", named | binding)
        self._ensure(self.admin.path("serviceaccounts"), named)
        self._let_nodes_read_claims()
        command = ["/plugin/dra_driver.py", self.node]
        folders = {"sockets": "/var/lib/kubelet/plugins_registry", "cdi": "/var/run/cdi"}
        self._start_stand_in(_DRIVER, command, account=_DRIVER, **folders)

    def _let_nodes_read_claims(self):
        """A node's own right to a claim may come an instant late, which stalls its pod a minute."""
        named = {"metadata": {"name": "read-claims"}}
        rule = {"apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims"], "verbs": ["get"]}
        self._ensure(f"{_RBAC}/clusterroles", named | {"rules": [rule]})
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": "read-claims"},
            "subjects": [{"kind": "Group", "name": "system:nodes"}],
        }
        self._ensure(f"{_RBAC}/clusterrolebindings", named | binding)

    def _start_stand_in(self, pod, command, account="default", **folders):
        folders["state"] = _STATE
        container = {
            "name": "main",
            "image": self.load(self._stand_ins),
            "command": [os.path.realpath(sys.executable), *command],
            "volumeMounts": [{"name": name, "mountPath": path} for name, path in folders.items()],
        }
        volumes = [
            {"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
            for name, path in folders.items()
        ]
        spec = {"containers": [container], "volumes": volumes, "nodeName": self.node}
        spec |= {"restartPolicy": "Never", "serviceAccountName": account}
        self._ensure(self.admin.path("pods"), {"metadata": {"name": pod}, "spec": spec})
        eventually(lambda: self._has_registered(pod), 180)

    def _has_registered(self, pod):
        state = PodState(self.admin.call("GET", self.admin.path("pods", pod)))
        if not (state.is_running or state.has_ended):
            return False
        log = self.admin.stream(self.admin.path("pods", pod, "log"), 30).data.decode()
        assert not state.has_ended, log
        return "registered" in log

    def healthy_cores(self):
        node = self.admin.call("GET", f"/api/v1/nodes/{self.node}")
        return int(node["status"]["allocatable"].get(CORES, 0))

    def patch_node(self, changes):
        self.admin.call("PATCH", f"/api/v1/nodes/{self.node}", changes)

    def _in_the_plugin(self, script):
        command = [os.path.realpath(sys.executable), "-c", f"import pathlib\n{script}"]
        problem = self.admin.run(_PLUGIN, command).problem
        assert problem is None, problem

    def plant(self, fault):
        """One of those that ci/cluster/device_plugin.py lists."""
        self._in_the_plugin(f"pathlib.Path('{_STATE}/faults/{fault}').touch()")
        if fault == "one-device":
            eventually(lambda: self.healthy_cores() == 2, 120)

    def remove_fault(self, fault):
        self._in_the_plugin(f"pathlib.Path('{_STATE}/faults/{fault}').unlink()")

    def set_driver(self, version):
        self._in_the_plugin(
            f"pathlib.Path('{_STATE}/sys/module/neuron/version').write_text('{version}')"
        )

    def mend(self, dra=None):
        """Remove every fault, every pod and every stuck mark.

        With an instance type for `dra`, the DRA driver takes the device plugin's place.
        """
        labels = {INSTANCE_TYPE: dra or SMALL, SIMULATED: None}
        self.patch_node({"metadata": {"labels": labels}, "spec": {"taints": None}})
        self.admin.call(
            "DELETE", self.admin.path("pods"), labelSelector=_OURS, gracePeriodSeconds=1
        )
        eventually(lambda: not (self.pods() or self.claims()), 120)
        self._in_the_plugin(
            f"for fault in pathlib.Path('{_STATE}/faults').iterdir(): fault.unlink()\n"
            f"for node in pathlib.Path('{_STATE}').glob('**/dev/*'):\n"
            "    node.write_bytes(bytes(node.stat().st_size))\n"
            f"for gpu in pathlib.Path('{_STATE}/gpus').glob('nvidia?'):\n"
            "    gpu.write_text(gpu.read_text().splitlines(True)[0])\n"
            f"draft = pathlib.Path('{_STATE}/dra/draft')\n"
            f"draft.write_text('{dra or ''}')\n"
            "draft.rename(draft.with_name('instance-type'))"
        )
        self.set_driver("2.28.0.0")
        self._settle_dra(dra)
        eventually(lambda: self.healthy_cores() == (0 if dra else CORES_IN_ALL), 120)

    def _settle_dra(self, instance_type):
        if instance_type:
            self._start_dra_driver()
            selector = {"cel": {"expression": 'device.driver == "neuron.aws.com"'}}
            body = {"metadata": {"name": "neuron.aws.com"}, "spec": {"selectors": [selector]}}
            self._ensure(f"{_DRA}/deviceclasses", body)
        else:
            self.admin.call("DELETE", f"{_DRA}/deviceclasses")

        def published():
            slices = self.admin.call("GET", f"{_DRA}/resourceslices")["items"]
            devices = [device for one in slices for device in one["spec"]["devices"]]
            return {device["attributes"]["instanceType"]["string"] for device in devices}

        eventually(lambda: published() == {instance_type} - {None}, 120)

    # What the plugin has made.

    def made(self, resource):
        return self.admin.call("GET", self.admin.path(resource), labelSelector=_OURS)["items"]

    def pods(self):
        return [PodState(pod) for pod in self.made("pods")]

    def claims(self):
        return self.admin.call("GET", f"{_DRA}/namespaces/{NAMESPACE}/resourceclaims")["items"]

    def settings(self, context=LIMITED):
        return {"runtime": "kubernetes", "kube_context": context, "kube_namespace": NAMESPACE}

    def flags(self, context=LIMITED):
        settings = self.settings(context).items()
        return [f"--neuron-{name.replace('_', '-')}={value}" for name, value in settings]


_OURS = "app.kubernetes.io/managed-by=pytest-neuron"


def dra_of(item):
    """The type of node that a test wants under DRA, as in `@pytest.mark.cluster(dra=SMALL)`."""
    types = [marker.kwargs.get("dra") for marker in item.iter_markers("cluster")]
    return next(filter(None, types), None)


@contextlib.contextmanager
def opened(context, load_command, images, folder):
    cluster = TestCluster(context, load_command, images, folder)
    with contextlib.closing(cluster.admin):
        cluster.set_up()
        yield cluster

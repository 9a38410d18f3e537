import pytest
import yaml
from support import api_server
from support.cluster import LIMITED
from support.cluster_extras import SHARED, Volume

from pytest_neuron.runtimes.kubernetes import release
from pytest_neuron.runtimes.kubernetes.mechanisms import DEVICE_PLUGIN


@pytest.fixture
def template(tmp_path):
    """Writes a pod template, and returns its path."""

    def write(container=None, **spec):
        path = tmp_path / "template.yaml"
        path.write_text(yaml.safe_dump({"spec": {"containers": [container or {}], **spec}}))
        return path

    return write


@pytest.fixture(scope="session")
def volume(_cluster):
    return Volume(_cluster)


@pytest.fixture
def with_volume(volume, template):
    """A template that names it."""
    return template(volumes=[SHARED])


@pytest.fixture
def _no_probes(monkeypatch):
    """Saves the seconds of each release check, where they are beside the point."""
    monkeypatch.setattr(release.ReleaseCheck, "run", lambda *_: release.unverified("not tried"))


@pytest.fixture
def on_cluster(cluster, harness_for):
    """Makes a harness whose servers are pods."""
    return lambda context=LIMITED, **more: harness_for(**cluster.settings(context), **more)


@pytest.fixture
def cluster_runs(cluster, runs, monkeypatch):
    """Inner runs on the cluster, in which the stand-in is vLLM's image."""
    flags = [*cluster.flags(), f"--neuron-image=vllm={cluster.vllm}"]
    monkeypatch.setattr(type(runs), "flags", flags)
    return runs


@pytest.fixture
def api(tmp_path, monkeypatch):
    """A scripted API server, which the context `it` leads to."""
    with api_server.serving() as server:
        (tmp_path / "kubeconfig").write_text(server.kubeconfig())
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        yield server


@pytest.fixture
def on_api(api, harness_for):
    """Makes a harness whose cluster is the scripted one."""
    settings = {"runtime": "kubernetes", "kube_context": "it", "kube_namespace": "tests"}

    def make(**more):
        harness = harness_for(**settings, **more)
        nodes = harness.allocator.cluster.nodes
        nodes.mechanism = nodes.mechanism or DEVICE_PLUGIN  # it has no scheduler to ask
        return harness

    return make

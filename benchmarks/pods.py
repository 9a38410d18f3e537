"""a pod's whole life, over the bare client; the release probe; and the calls made for 50 pods"""

import collections
import contextlib
import http.client
import os
import statistics
import time
from unittest import mock

from benchmarks.overhead import COMMAND
from benchmarks.tools import engine_or_none, scratch
from pytest_neuron import HTTPServer
from pytest_neuron.runtimes.kubernetes.connection import Connection
from pytest_neuron.runtimes.kubernetes.mechanisms.device_plugin import CORES

ROUNDS = 10
MANY = 50
IDLE_SECONDS = 30


def floor(api, namespace, image):
    """Create, watch until it runs, poll through port-forward, delete, watch until it has gone."""
    from kubernetes import watch

    container = {
        "name": "main",
        "image": image,
        "command": COMMAND,
        "resources": {"limits": {CORES: "1"}},
    }
    spec = {"containers": [container], "restartPolicy": "Never"}
    pod = api.create_namespaced_pod(
        namespace, {"metadata": {"generateName": "bare-"}, "spec": spec}
    )
    name = pod.metadata.name
    events = watch.Watch().stream(
        api.list_namespaced_pod, namespace, field_selector=f"metadata.name={name}"
    )
    with contextlib.closing(events):
        next(event for event in events if event["object"].status.phase == "Running")
        while not answers(api, namespace, name):
            time.sleep(0.005)
        api.delete_namespaced_pod(name, namespace)
        next(event for event in events if event["type"] == "DELETED")


def answers(api, namespace, name):
    from kubernetes import stream

    forward = stream.portforward(
        api.connect_get_namespaced_pod_portforward, name, namespace, ports="8000"
    )
    connection = http.client.HTTPConnection("unused")
    connection.sock = forward.socket(8000)
    with contextlib.suppress(OSError), contextlib.closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def timing(times):
    began = time.perf_counter()
    yield
    times.append(time.perf_counter() - began)


def one_at_a_time(harness, image):
    from kubernetes import client, config

    settings = harness.settings
    files = os.environ["KUBECONFIG"]
    api = client.CoreV1Api(config.new_client_from_config(files, settings.kube_context))
    bare = []
    ours = []
    probes = []
    for _ in range(ROUNDS + 1):
        with timing(bare):
            floor(api, settings.kube_namespace, image)
        with timing(ours):
            server = harness.launch(HTTPServer(COMMAND, port=8000, image=image, cores=1))
            harness.supervisor.halt()
        with timing(probes):
            server.assert_cores_released()
        harness.end()
    least, taken, probe = (statistics.median(times[1:]) for times in (bare, ours, probes))
    print(f"  {taken / least:.2f} ({taken:.2f} s over {least:.2f} s, medians of {ROUNDS})")
    print(f"  the release probe takes {probe / least:.2f} of a bare life more ({probe:.2f} s)")


def many_at_once(harness, image):
    calls = collections.Counter()
    serialize = Connection._serialize

    def counting(self, method, path, *more):
        calls[f"{method} {'/'.join(path.split('/namespaces/')[1].split('/')[1::2])}"] += 1
        return serialize(self, method, path, *more)

    spec = HTTPServer(COMMAND, port=8000, image=image, cores=0)
    stack = harness.open(spec)
    with mock.patch.object(Connection, "_serialize", counting):
        servers = [stack.launch(spec, wait=False) for _ in range(MANY)]
        for server in servers:
            server.assert_loaded()
        print(f"  calls to start {MANY} pods: {dict(calls)}")
        calls.clear()
        time.sleep(IDLE_SECONDS)
        print(f"  calls in {IDLE_SECONDS} s with {MANY} pods running: {dict(calls)}")
    for server in servers:
        server.stop(wait=False)


def main(options):
    from support import cluster as cluster_kit
    from support.harness import Harness
    from support.images import Images

    if not (options.cluster_context and options.cluster_load):
        print(
            "  not run: needs --cluster-context and --cluster-load "
            "(see docs/internals/contributing.md)"
        )
        return
    if not (engine := engine_or_none()):
        return
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch())
        images = Images(engine.client)
        opening = cluster_kit.opened(options.cluster_context, options.cluster_load, images, folder)
        cluster = stack.enter_context(opening)
        cluster.mend()
        image = cluster.bare
        stack.enter_context(mock.patch.dict(os.environ, KUBECONFIG=str(cluster.kubeconfig)))
        harness = stack.enter_context(contextlib.closing(Harness(folder, **cluster.settings())))
        one_at_a_time(harness, image)
        many_at_once(harness, image)

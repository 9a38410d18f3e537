"""A stand-in for AWS's Neuron DRA driver. It runs in a pod beside the stand-in device plugin.

usage: dra_driver.py NODE

It publishes the attributes that AWS's guide to DRA lists, and takes a claim's configuration as
strictly as AWS's driver does. It has the node only while UNDER_DRA names one of these:
    inf2.24xlarge   the device plugin's own devices, which belong to no group
    trn2.48xlarge   sixteen devices of eight physical cores, in a grid

Of the device plugin's faults it has `refuse` and `leak`. `refuse-once` is its own.
"""

import json
import os
import shutil
import ssl
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from devices import (
    DRIVER_VERSION,
    FAULTS,
    STATE,
    UNDER_DRA,
    has_fault,
    make_devices,
    mounts,
    nodes,
    type_under_dra,
    variables,
)
from protobuf import field, values

NODE = sys.argv[1]
DRIVER = "neuron.aws.com"
GRID = "trn2.48xlarge"
SOCKET = f"/var/lib/kubelet/plugins_registry/{DRIVER}.sock"
CDI = Path("/var/run/cdi")
CDI_KIND = f"{DRIVER}/claim"
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
API = f"https://{os.environ['KUBERNETES_SERVICE_HOST']}/apis/resource.k8s.io/v1"


def call(method, path, body=None):
    headers = {
        "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
        "Content-Type": "application/json",
    }
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(f"{API}/{path}", data, headers, method=method)
    context = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    with urllib.request.urlopen(request, timeout=60, context=context) as response:
        return json.load(response)


# What the node offers.


def root_of(kind):
    return UNDER_DRA.with_name("grid") if kind == GRID else STATE


def describe(number, kind):
    attributes = {
        "deviceId": {"int": number},
        "instanceType": {"string": kind},
        "neuronDriverVersion": {"string": DRIVER_VERSION},
        "draDriverVersion": {"version": "1.0.0"},
        "resourceType": {"string": "neuron_device"},
    }
    if kind == GRID:
        attributes["topology_x"] = {"int": number // 4}
        attributes["topology_y"] = {"int": number % 4}
        for size in (1, 4, 8, 16):
            group = f"{NODE}-{size}-{number // size}"
            attributes[f"resource.aws.com/devicegroup{size}_id"] = {"string": group}
    return {"name": f"neuron-device-{number}", "attributes": attributes}


def publish(kind):
    call("DELETE", f"resourceslices?fieldSelector=spec.nodeName={NODE}")
    if not kind:
        return
    root = root_of(kind)
    if kind == GRID:
        shutil.rmtree(root, ignore_errors=True)
        make_devices(root, 16, 8)
    spec = {
        "driver": DRIVER,
        "nodeName": NODE,
        "pool": {"name": NODE, "generation": 1, "resourceSliceCount": 1},
        "devices": [describe(number, kind) for number in range(len(os.listdir(root / "dev")))],
    }
    call("POST", "resourceslices", {"metadata": {"generateName": f"{NODE}-"}, "spec": spec})


# What the kubelet asks.


def get_info(*_):
    return field(1, "DRAPlugin") + field(2, DRIVER) + field(3, SOCKET) + field(4, "v1.DRAPlugin")


def note_registration(request, _):
    if not any(values(request, 1)):
        print("refused:", *values(request, 2), flush=True)
        os._exit(1)
    print("registered", flush=True)
    return b""


def claims_in(request):
    """Each is a namespace, a uid and a name."""
    for claim in values(request, 1):
        yield [next(values(claim, number)).decode() for number in (1, 2, 3)]


def prepare(request, _):
    answer = b""
    for namespace, uid, name in claims_in(request):
        claim = call("GET", f"namespaces/{namespace}/resourceclaims/{name}")
        try:
            outcome = prepare_claim(uid, claim["status"]["allocation"]["devices"])
        except ValueError as error:
            outcome = field(2, str(error))
        answer += field(1, field(1, uid), field(2, outcome))
    return answer


def prepare_claim(uid, allocation):
    if has_fault("refuse") or has_fault("refuse-once"):
        (FAULTS / "refuse-once").unlink(missing_ok=True)
        raise ValueError("the stand-in was told to refuse")
    kind = type_under_dra()
    env = variables()
    for config in allocation.get("config", ()):
        env["NEURON_LOGICAL_NC_CONFIG"] = core_size_in(config["opaque"]["parameters"], kind)
    results = allocation["results"]
    numbers = sorted(int(result["device"].rpartition("-")[2]) for result in results)
    write_cdi(uid, env, root_of(kind), numbers)
    answer = b""
    for result in results:
        request = result["request"].partition("/")[0]
        names = field(1, request) + field(2, NODE) + field(3, result["device"])
        answer += field(1, names, field(4, f"{CDI_KIND}={uid}"))
    return answer


def core_size_in(parameters, kind):
    head = {"apiVersion": "neuron.aws.com/v1", "kind": "NeuronConfig"}
    for size in (1, 2) if kind == GRID else ():
        if parameters == {**head, "logicalNeuronCore": size}:
            return size
    raise ValueError(f"{kind} takes no configuration {parameters}")


def write_cdi(uid, env, root, numbers):
    edits = {
        "env": [f"{name}={value}" for name, value in env.items()],
        "deviceNodes": [
            {"path": inside, "hostPath": outside} for inside, outside in nodes(root, numbers)
        ],
        "mounts": [
            {
                "containerPath": inside,
                "hostPath": outside,
                "options": ["bind", "ro" if is_read_only else "rw"],
            }
            for inside, outside, is_read_only in mounts(root, numbers)
        ],
    }
    devices = [{"name": uid, "containerEdits": edits}]
    draft = CDI / f"{uid}.draft"
    draft.write_text(json.dumps({"cdiVersion": "0.6.0", "kind": CDI_KIND, "devices": devices}))
    draft.rename(CDI / f"{uid}.json")


def unprepare(request, _):
    answer = b""
    for _, uid, _ in claims_in(request):
        (CDI / f"{uid}.json").unlink(missing_ok=True)
        answer += field(1, field(1, uid), field(2))
    return answer


def serve():
    services = {
        "pluginregistration.Registration": {
            "GetInfo": get_info,
            "NotifyRegistrationStatus": note_registration,
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": prepare,
            "NodeUnprepareResources": unprepare,
        },
    }
    server = grpc.server(ThreadPoolExecutor(4))
    for name, methods in services.items():
        handlers = {one: grpc.unary_unary_rpc_method_handler(methods[one]) for one in methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    server.add_insecure_port(f"unix:{SOCKET}")
    server.start()
    return server


server = serve()
published = ""
while True:
    wanted = type_under_dra()
    if wanted != published:
        publish(wanted)
        published = wanted
    time.sleep(0.1)

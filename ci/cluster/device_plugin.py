"""A stand-in for Neuron's device plugin and NVIDIA's. It runs in a pod, and needs only grpcio.

usage: device_plugin.py DEVICES

Each device has two cores. While the DRA driver has the node, all of them are unhealthy, as they are
for some minutes after a real plugin was removed.

A file in STATE/faults plants the fault of its name:
    refuse       Allocate fails
    same-core    every one-core pod is given core 0
    leak         the cores of a stand-in server stay marked after it has gone
    last-first   the highest free ids are preferred, and not the lowest
    one-device   the other devices are unhealthy
    no-gpu       a pod is given none of its GPUs, as where NVIDIA's runtime is not the default
"""

import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gpus
import grpc
from devices import (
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
from protobuf import field, flag, values

DEVICES = int(sys.argv[1])
PER_DEVICE = 2
SOCKETS = "/var/lib/kubelet/device-plugins"


def response(env, files, device_nodes):
    for name, value in env.items():
        yield field(1, field(1, name), field(2, value))
    for inside, outside, is_read_only in files:
        yield field(2, field(1, inside), field(2, outside), flag(3) if is_read_only else b"")
    for inside, outside in device_nodes:
        yield field(3, field(1, inside), field(2, outside), field(3, "rw"))


class Resource:
    """One of the two resources, whose ids stand for so many cores each."""

    vendor = "aws.amazon.com"

    def __init__(self, name, cores_each):
        self.name = name
        self.ids = range(DEVICES * PER_DEVICE // cores_each)
        self.cores_each = cores_each

    def cores_of(self, number):
        return range(number * self.cores_each, (number + 1) * self.cores_each)

    def health(self, number):
        if type_under_dra():
            return "Unhealthy"
        if has_fault("one-device") and self.cores_of(number)[0] >= PER_DEVICE:
            return "Unhealthy"
        return "Healthy"

    def list_and_watch(self, _, context):
        told = None
        while context.is_active():
            now = b"".join(field(1, field(1, str(i)), field(2, self.health(i))) for i in self.ids)
            if now != told:
                yield now
            told = now
            time.sleep(0.2)

    def prefer(self, request, _):
        """Neighbours, as AWS's scheduler extension picks, since the runtime takes no others."""
        answer = b""
        for container in values(request, 1):
            free = sorted(map(int, values(container, 1)), reverse=has_fault("last-first"))
            (size,) = values(container, 3)
            runs = [free[start : start + size] for start in range(len(free) - size + 1)]
            closest = min(runs, key=lambda run: abs(run[-1] - run[0]))
            answer += field(1, *(field(1, str(number)) for number in closest))
        return answer

    def allocate(self, request, context):
        if has_fault("refuse"):
            context.abort(grpc.StatusCode.UNKNOWN, "the stand-in was told to refuse")
        answer = b""
        for container in values(request, 1):
            ids = map(int, values(container, 1))
            cores = sorted(core for number in ids for core in self.cores_of(number))
            if has_fault("same-core") and len(cores) == 1:
                cores = [0]
            answer += field(1, *self.grant(cores))
        return answer

    def grant(self, cores):
        devices = sorted({core // PER_DEVICE for core in cores})
        env = variables()
        if self.name == "neuroncore":
            seen = [devices.index(c // PER_DEVICE) * PER_DEVICE + c % PER_DEVICE for c in cores]
            env["NEURON_RT_VISIBLE_CORES"] = ",".join(map(str, seen))
        return response(env, mounts(STATE, devices), nodes(STATE, devices))

    def serve(self):
        options = flag(2)  # it has preferences
        methods = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: options),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self.list_and_watch),
            "GetPreferredAllocation": grpc.unary_unary_rpc_method_handler(self.prefer),
            "Allocate": grpc.unary_unary_rpc_method_handler(self.allocate),
        }
        handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
        server = grpc.server(ThreadPoolExecutor(4), [handler])
        server.add_insecure_port(f"unix:{SOCKETS}/{self.name}.sock")
        server.start()
        request = (
            field(1, "v1beta1")
            + field(2, f"{self.name}.sock")
            + field(3, f"{self.vendor}/{self.name}")
            + field(4, options)
        )
        authority = [("grpc.default_authority", "localhost")]
        with grpc.insecure_channel(f"unix:{SOCKETS}/kubelet.sock", authority) as channel:
            register = channel.unary_unary("/v1beta1.Registration/Register")
            register(request, timeout=30, wait_for_ready=True)
        return server


class Gpus(Resource):
    """It also does the work of NVIDIA's runtime, which the node lacks."""

    vendor = "nvidia.com"

    def __init__(self):
        super().__init__("gpu", 1)
        self.ids = range(gpus.COUNT)

    def health(self, _number):
        return "Healthy"

    def grant(self, minors):
        if has_fault("no-gpu"):
            minors = []
        return response(variables(), gpus.mounts(minors), gpus.nodes(minors))


for folder in STATE.iterdir():
    shutil.rmtree(folder)
FAULTS.mkdir()
UNDER_DRA.parent.mkdir()
UNDER_DRA.touch()
make_devices(STATE, DEVICES, PER_DEVICE)
gpus.make()
resources = [Resource("neuroncore", 1), Resource("neuron", PER_DEVICE), Gpus()]
servers = [resource.serve() for resource in resources]
print("registered", flush=True)
servers[0].wait_for_termination()

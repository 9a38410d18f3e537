"""Manifests that get their devices by DRA."""

import json

import pytest

from pytest_neuron import HTTPServer
from pytest_neuron.errors import InputError

LNC = "NEURON_LOGICAL_NC_CONFIG"
NEURON = {"deviceClassName": "neuron.aws.com"}
FOUR = {"name": "neurons", "exactly": {**NEURON, "count": 4}}
EFA = {"name": "efas", "exactly": {"deviceClassName": "efa.networking.k8s.aws", "count": 4}}


def config(*requests, kind="NeuronConfig", **parameters):
    parameters = {"apiVersion": "neuron.aws.com/v1", "kind": kind, **parameters}
    return {"requests": requests, "opaque": {"driver": "neuron.aws.com", "parameters": parameters}}


def template(*requests, config=()):
    spec = {"spec": {"devices": {"requests": requests, "config": config}}}
    return {"kind": "ResourceClaimTemplate", "metadata": {"name": "theirs"}, "spec": spec}


def pod(*uses, source="resourceClaimTemplateName", **container):
    container = {"name": "server", "image": "i", "args": ["serve"], **container}
    container["resources"] = {"claims": uses or [{"name": "own"}]}
    sidecar = {"name": "proxy"}
    spec = {
        "containers": [sidecar, container],
        "resourceClaims": [{"name": "own", source: "theirs"}],
    }
    return {"kind": "Pod", "metadata": {"name": "llm"}, "spec": spec}


@pytest.fixture
def read(tmp_path):
    def read(*documents, ignore=(), **fields):
        other = {"kind": "Pod", "metadata": {"name": "cache"}, "spec": {"containers": [{}]}}
        path = tmp_path / "app.yaml"
        path.write_text("\n---\n".join(map(json.dumps, (other, *documents))))
        return HTTPServer.from_manifest(path, port=80, ignore=["proxy", *ignore], **fields)

    return read


@pytest.mark.parametrize(
    ("requests", "devices"),
    [
        ([FOUR], 4),
        ([{"name": "by-default", "exactly": NEURON}], 1),
        ([{"name": "before-v1", **NEURON, "count": 8}], 8),
        ([{"name": "n", "firstAvailable": [{"name": "a", **NEURON, "count": 2}, NEURON]}], 2),
        ([FOUR, {**FOUR, "name": "more"}], 8),
    ],
)
def test_the_lease_has_the_devices_that_are_claimed(read, requests, devices):
    spec = read(pod(), template(*requests))
    assert (spec.devices, spec.cores, LNC in spec.env) == (devices, None, False)


def test_a_claim_is_read_as_its_template_is(read):
    claim = {"kind": "ResourceClaim", "metadata": {"name": "theirs"}, **template(FOUR)["spec"]}
    assert read(pod(source="resourceClaimName"), claim).devices == 4


def test_a_container_gets_only_the_request_that_it_names_and_that_once(read):
    use = {"name": "own", "request": "neurons"}
    spec = read(pod(use, use), template(FOUR, EFA, config=[config("efas", logicalNeuronCore=1)]))
    assert (spec.devices, LNC in spec.env) == (4, False)


def test_the_claims_core_size_is_the_servers_unless_the_caller_gives_one(read):
    documents = pod(), template(FOUR, config=[config("neurons", logicalNeuronCore=1)])
    assert read(*documents).env[LNC] == "1"
    assert read(*documents, env={LNC: 2}).env[LNC] == "2"


def test_a_class_in_the_file_may_stand_for_neurons(read):
    selector = {"cel": {"expression": "device.driver == 'neuron.aws.com'"}}
    of_the_class = {"selectors": [selector], "config": [config(logicalNeuronCore=1)]}
    device_class = {"kind": "DeviceClass", "metadata": {"name": "fast"}, "spec": of_the_class}
    spec = read(
        pod(), device_class, template({"name": "n", "exactly": {"deviceClassName": "fast"}})
    )
    assert (spec.devices, spec.env[LNC]) == (1, "1")


WHOLE_NODE = {**NEURON, "selectors": [{"cel": {"expression": "a.resourceType == 'neuron_node'"}}]}


@pytest.mark.parametrize(
    ("documents", "complaint", "way_out"),
    [
        ([], "ResourceClaimTemplate theirs, which is not in", {"ignore": ["claims"], "devices": 4}),
        ([template(FOUR, EFA)], "efas, for devices of the class efa", {"ignore": ["claims"]}),
        ([template({**NEURON, "allocationMode": "All"})], "all of a node's", {"devices": 4}),
        ([template(WHOLE_NODE)], "all of a node's", {"devices": 4}),
        (
            [template(FOUR, config=[config(kind="UltraServerConfig")])],
            "the claim's UltraServerConfig",
            {"ignore": ["claims"]},
        ),
        (
            [template(FOUR, config=[config(logicalNeuronCoreCount=1)])],
            "`logicalNeuronCoreCount` in",
            {"ignore": ["claims"]},
        ),
    ],
)
def test_what_is_refused_has_a_way_out(read, documents, complaint, way_out):
    with pytest.raises(InputError, match=complaint):
        read(pod(), *documents)
    assert read(pod(), *documents, **way_out).devices == 4


@pytest.mark.parametrize(
    ("documents", "complaint"),
    [
        ([pod({"name": "other"})], "which `resourceClaims` lacks"),
        ([pod(source="misspelt")], "needs either"),
        ([pod({"name": "own", "request": "absent"}), template(FOUR)], "has no request absent"),
        ([pod(), template({**NEURON, "count": "4"})], "ResourceClaimTemplate/theirs is not as"),
        ([pod(), template({**NEURON, "allocationMode": "all"})], "neither ExactCount nor All"),
        ([pod(), template(FOUR, config=[config(logicalNeuronCore=True)])], "the number 1 or 2"),
        (
            [
                pod(env=[{"name": LNC, "value": "2"}]),
                template(FOUR, config=[config(logicalNeuronCore=1)]),
            ],
            f"`logicalNeuronCore` is 1, but {LNC}",
        ),
    ],
)
def test_a_mistake_in_a_claim_is_named(read, documents, complaint):
    with pytest.raises(InputError, match=complaint):
        read(*documents)

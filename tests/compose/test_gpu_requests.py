"""A service that asks for NVIDIA GPUs, in each way that Compose has."""

import pytest

from pytest_neuron import VLLM, Group
from pytest_neuron.errors import InputError, OtherChip


def reserving(request):
    return f"deploy: {{resources: {{reservations: {{devices: [{{{request}}}]}}}}}}"


@pytest.fixture
def write(_compose, tmp_path):
    def write(**services):
        lines = [
            f"  {name}: {{image: v, command: vllm serve org/m -tp 4, {keys}}}"
            for name, keys in services.items()
        ]
        (tmp_path / "compose.yaml").write_text("\n".join(["services:", *lines]))
        return tmp_path / "compose.yaml"

    return write


# With all of its host's GPUs, a service takes the four that its command names.
SIZES = {
    "gpus: all": 4,
    "gpus: [{driver: nvidia, count: 2}]": 2,
    "gpus: [{device_ids: ['0,3', '3']}]": 2,
    reserving("driver: nvidia, count: '3', capabilities: [gpu]"): 3,
    reserving("count: all, capabilities: [gpu]"): 4,
    reserving("capabilities: [gpu]"): 4,
    reserving("device_ids: ['5', GPU-3a23c669], capabilities: [gpu]"): 2,
    reserving("driver: cdi, device_ids: [nvidia.com/gpu=1], capabilities: [gpu]"): 1,
    "devices: [nvidia.com/gpu=0, nvidia.com/gpu=1]": 2,
    "devices: [/dev/nvidia2, /dev/nvidiactl, /dev/nvidia-uvm]": 1,
    "runtime: nvidia": 4,
    "runtime: nvidia, environment: {NVIDIA_VISIBLE_DEVICES: '1, 2'}": 2,
    "gpus: [{count: 1}], environment: {NVIDIA_VISIBLE_DEVICES: all}": 1,
    "gpus: all, environment: {CUDA_VISIBLE_DEVICES: '6,7'}": 2,
    "gpus: [{count: 3}], environment: {CUDA_VISIBLE_DEVICES: 2}": 1,
    "gpus: all, environment: {CUDA_VISIBLE_DEVICES: ''}": 0,
    "gpus: all, environment: {CUDA_VISIBLE_DEVICES: -1}": 0,
    "gpus: [{count: 0}]": 0,
    "runtime: nvidia, environment: {NVIDIA_VISIBLE_DEVICES: void}": 0,
    "environment: {NVIDIA_VISIBLE_DEVICES: all}": 0,
}


def test_each_way_to_ask_sizes_the_lease_and_reaches_no_engine(write):
    names = {f"s{number}": keys for number, keys in enumerate(SIZES)}
    path = write(**names)
    found = {}
    for name, keys in names.items():
        spec = VLLM.from_compose(path, name)
        found[keys] = spec.devices or 0
        assert spec._origin.family == ("nvidia" if spec.devices else None)
        assert (dict(spec.docker), dict(spec.env)) == ({}, {})
    assert found == SIZES


def test_the_caller_may_resize_it_or_run_it_without_gpus(write):
    path = write(llm="gpus: all")
    resized = VLLM.from_compose(path, cores=8)
    assert (resized.cores, resized.devices, resized._origin.family) == (8, None, "nvidia")
    assert VLLM.from_compose(path, ignore=["gpus"])._origin.family is None


def test_the_driver_s_capabilities_are_kept(write):
    path = write(llm=reserving("count: 1, capabilities: [gpu, video, compute]"))
    assert VLLM.from_compose(path).env == {"NVIDIA_DRIVER_CAPABILITIES": "compute,video"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("gpus: [{driver: amd}]", r"another vendor .*ignore=\['gpus'\]"),
        ("gpus: [{device_ids: ['0:1']}]", "0:1 is a MIG slice"),
        ("gpus: [{device_ids: [first]}]", "'first' is not a GPU's index"),
        ("gpus: [{count: 9999999999}]", "the limit is 1024"),
        ("gpus: all, devices: [/dev/neuron0]", "both GPUs and Neuron devices"),
        ("volumes: ['/dev/nvidia0:/dev/nvidia0']", "devices that are not leased"),
        (
            "gpus: [{device_ids: ['3']}], environment: {CUDA_VISIBLE_DEVICES: 3}",
            "names GPU 3, but the container's GPUs are numbered from 0 to 0",
        ),
    ],
)
def test_what_no_lease_can_give_is_refused(write, keys, message):
    with pytest.raises(InputError, match=message):
        VLLM.from_compose(write(llm=keys))


def test_each_service_of_a_group_gets_its_own(write):
    path = write(
        first="gpus: [{count: 2}]",
        second="gpus: all, environment: {CUDA_VISIBLE_DEVICES: 2}",
        third="user: me",
    )
    group = Group.from_compose(path, entry="first")
    assert [need.devices for need in group._needs()] == [2, 1]
    assert group._members()["third"].cores == 0


def test_services_that_docker_would_put_on_one_gpu_are_refused(write):
    path = write(first="gpus: [{count: 1}]", second="gpus: [{count: 1}]")
    with pytest.raises(InputError, match="first and second would compete for GPU 0"):
        Group.from_compose(path, entry="first")._members()
    apart = Group.from_compose(path, entry="first", services={"second": {"cores": 4}})
    assert len(apart._needs()) == 2


def test_a_file_that_asks_for_gpus_is_not_tried_on_neuron(write, harness):
    with pytest.raises(OtherChip, match="needs --neuron-accelerator=nvidia"):
        harness.open(VLLM.from_compose(write(llm="gpus: all")))

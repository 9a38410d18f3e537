"""Which GPUs a run may use, and how a lease is put to a process. NVML is the real bindings'."""

import importlib.util

import pytest
from support.gpus import P5, befall, node_of, server

from pytest_neuron.core.accelerators import NEURON, NVIDIA
from pytest_neuron.core.values import Need
from pytest_neuron.errors import DriverError, InputError, Unsuitable
from pytest_neuron.hardware.choice import hardware_at
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.simulator.host import build, driver_of
from pytest_neuron.util.ranges import bits


def hardware_in(root, **more):
    return hardware_at(HostPaths(root, root.with_name("state"), accelerator=NVIDIA, **more))


def test_the_simulator_and_the_bindings_find_the_same_host(root):
    befall(root, 1, "mig")
    befall(root, 5, "lost")
    found = hardware_in(root).discover({}, True)
    simulated = hardware_in(root, simulated=True, ioctl=driver_of(P5)).discover({}, True)
    assert found == simulated
    assert (found.instance_type, found.family) == (P5, "nvidia")
    assert [device.index for device in found.devices] == [0, 2, 3, 4, 6, 7]
    assert [device.minor for device in found.devices] == [2, 0, 1, 6, 4, 5]


@pytest.mark.parametrize(("word", "why"), [("mig", "it is in MIG mode"), ("lost", ".*GPU is lost")])
def test_a_gpu_that_cannot_be_leased_is_left_out_with_the_reason(root, open_run, word, why):
    befall(root, 1, word)
    run = open_run()
    with pytest.raises(Unsuitable, match=f"8 GPUs; .* GPUs 0,2-7; GPU 1 is left out: {why}"):
        run.lease(8)
    assert [text[:17] for text in run.warnings] == ["GPU 1 is left out"]


def test_cuda_does_not_count_a_lost_gpu(root, open_run):
    befall(root, 1, "lost")
    assert open_run().lease((2,)).lease.env["CUDA_VISIBLE_DEVICES"] == "1"


def test_under_mps_all_are_left_out(root):
    (root / "control").touch()
    hardware = hardware_in(root)
    assert hardware.discover({"CUDA_MPS_PIPE_DIRECTORY": str(root)}, True) is None
    assert "MPS is on" in hardware.why_none()


def test_a_driver_that_fails_is_an_error_only_where_there_are_gpus(root, monkeypatch, tmp_path):
    monkeypatch.delenv("NEURON_SIM_ROOT")
    with pytest.raises(DriverError, match=r"Driver Not Loaded.*nvidia-smi"):
        hardware_in(root).discover({}, True)
    laptop = hardware_in(tmp_path)
    assert laptop.discover({}, True) is None
    assert "this host has no GPU" in laptop.why_none()


def test_the_want_of_the_extra_is_named(root, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(DriverError, match="pip install nvidia-ml-py"):
        hardware_in(root).discover({}, True)


def test_an_inherited_list_limits_the_run(root):
    hardware = hardware_in(root)
    inventory = hardware.discover({}, True)

    def allowed(value):
        slots = hardware.inherited_slots(inventory, {"CUDA_VISIBLE_DEVICES": value})
        return inventory.core_ids(slots)

    uuid = node_of(root, 6).read_text().split()[0]
    assert allowed("3, 1") == (1, 3)
    assert allowed(f"{uuid},GPU-51510002") == (2, 6)
    assert allowed("0,-1,2") == (0,)
    assert allowed("") == ()
    for wrong in ("8", "0-3", "GPU-5151", "MIG-1"):
        with pytest.raises(InputError, match=f"inherited CUDA_VISIBLE_DEVICES has '{wrong}'"):
            allowed(wrong)


def test_a_lease_stays_within_what_was_inherited(open_run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    run = open_run()
    env = run.lease(2).lease.env
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("4,5", "PCI_BUS_ID")
    assert run.lease(1, wait=False) is None


def test_linked_gpus_are_preferred_and_never_required(root):
    for gpu in range(8):
        befall(root, gpu, f"bridge={gpu // 2}")
    hardware = hardware_in(root)
    inventory = hardware.discover({}, True)

    def starts(gpus, allowed=inventory.slots):
        return list(bits(hardware.want_for(Need(gpus), inventory, allowed, True).starts))

    assert starts(2) == [0, 2, 4, 6]
    assert starts(2, allowed=0b0110) == [1]
    assert starts(3) == [0, 1, 2, 3, 4, 5]


def test_gpus_whose_nodes_are_apart_make_no_lease(open_run):
    with pytest.raises(Unsuitable, match="numbered in a row"):
        open_run().lease((1, 2))


def test_a_container_counts_its_gpus_from_zero(open_run):
    devices = open_run().lease((4, 5)).allocation.lend_to_container()
    assert devices.pinning()["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert [node.in_a_container for node in devices.nodes] == ["/dev/nvidia6", "/dev/nvidia7"]
    assert [uuid[:12] for uuid in devices.uuids] == ["GPU-51510004", "GPU-51510005"]


def test_a_server_without_cores_sees_no_gpu(open_run):
    launched = open_run().launch(server("print('sees', chip.visible_gpus(), flush=True)", cores=0))
    assert "sees []" in launched.logs


def test_a_spec_may_not_choose_its_own_gpus(open_run):
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES comes from the lease"):
        open_run().launch(server(env={"CUDA_VISIBLE_DEVICES": "3"}))


def test_cores_and_gpus_of_one_host_have_a_ledger_each(open_run, short_tmp):
    build("inf2.xlarge", short_tmp / "inf2")
    cores = open_run(accelerator=NEURON, root=short_tmp / "inf2", ignore_evidence=("marks",))
    gpus = open_run()
    assert cores.lease(2)
    assert gpus.lease(8, wait=False)
    assert gpus.state_dir == cores.state_dir / "nvidia"
    # Earlier versions read this, and refuse a field that they don't know.
    assert "accelerator" not in cores.host.paths.to_json()

import contextlib
import errno
import json
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.trees import make_tree, set_listing, set_tool, sysfs, write

from pytest_neuron.diagnosis.versions import known_conflict, sdk_release
from pytest_neuron.errors import DriverError, InputError
from pytest_neuron.hardware.neuron import neuron_ls
from pytest_neuron.hardware.neuron.discovery import discover, why_none
from pytest_neuron.simulator import host


def cores_of(inventory):
    return inventory.core_ids(inventory.slots)


def test_sysfs_alone_is_enough(tmp_path):
    make_tree(tmp_path, "inf2.24xlarge", range(6))
    write(tmp_path, f"{sysfs(1)}/connected_devices", "2, 0\n")
    found = discover(tmp_path, {})
    assert (found.family, found.instance_type) == ("inf2", "inf2.24xlarge")
    assert (found.driver_version, found.lnc) == ("2.27.4.0", 1)
    assert cores_of(found) == tuple(range(12))
    assert found.devices[1].links == (0, 2)
    assert "not installed" in found.tool_problem


def test_neuron_ls_alone_is_enough(tmp_path):
    write(tmp_path, "dev/neuron0", "")
    fields = {"logical_neuroncore_config": 2, "instance_type": "trn2.3xlarge", "numa_node": "-1"}
    set_listing(tmp_path, devices=[0], cores=4, neuroncore_ids=[0, 1, 2, 3], **fields)
    found = discover(tmp_path, {})
    assert (found.family, found.physical_per_device, cores_of(found)) == ("trn2", 8, (0, 1, 2, 3))


def test_old_tools_give_no_core_ids_and_devices_need_not_be_consecutive(tmp_path):
    make_tree(tmp_path, "trn2n.48xlarge", [0, 15], cores=8)
    fields = {
        "logical_neuroncore_config": 2,
        "connected_to": [12, 3, 4, 1],
        "neuron_processes": None,
    }
    set_listing(tmp_path, devices=[0, 15], cores=4, **fields)
    found = discover(tmp_path, {})
    assert cores_of(found) == (0, 1, 2, 3, 60, 61, 62, 63)
    assert found.devices[0].links == (1, 3, 4, 12)


def test_the_logical_core_size_is_the_process_s_own(tmp_path):
    make_tree(tmp_path, "trn2.3xlarge", [0], cores=8)
    assert len(cores_of(discover(tmp_path, {}))) == 4
    assert len(cores_of(discover(tmp_path, {"NEURON_LOGICAL_NC_CONFIG": "1"}))) == 8
    with pytest.raises(InputError, match="not 1 or 2"):
        discover(tmp_path, {"NEURON_LOGICAL_NC_CONFIG": "3"})


@pytest.mark.usefixtures("_root")
def test_a_renamed_node_keeps_its_host_number_and_sysfs_is_not_counted(tmp_path):
    make_tree(tmp_path, devices=range(16), nodes=False)
    os.mknod(tmp_path / "dev/neuron0", stat.S_IFCHR | 0o666, os.makedev(240, 13))
    (device,) = (found := discover(tmp_path, {})).devices
    assert (device.index, device.minor, device.slots) == (0, 13, 0b11 << 26)
    assert cores_of(found) == (0, 1)


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("echo 'Failed to load MLA system information' >&2; exit 1", "Failed to load MLA"),
        ("echo '{\"devices\": []}'", "unknown shape"),
        ("echo '[{'", "unknown shape"),
        ("exec sleep 600", "no answer"),
    ],
)
def test_a_tool_that_fails_or_hangs_is_done_without(tmp_path, monkeypatch, script, problem):
    monkeypatch.setattr(neuron_ls, "TIMEOUT", 0.2 if "sleep" in script else 60)
    set_tool(make_tree(tmp_path), script)
    found = discover(tmp_path, {})
    assert problem in found.tool_problem
    assert len(found.devices) == 4


def test_a_tool_that_fails_once_or_lacks_a_flag_is_tried_again(tmp_path):
    set_listing(make_tree(tmp_path))
    set_tool(
        tmp_path,
        f"""cd {tmp_path}; [ -e tried ] || {{ : > tried; exit 1; }}
        [ $# = 1 ] || {{ echo 'unknown flag'; exit 1; }}; cat listing.json""",
    )
    assert discover(tmp_path, {}).tool_problem is None


def test_no_hardware_is_not_an_error(tmp_path):
    write(tmp_path, "sys/devices/virtual/dmi/id/product_name", "m7i.large\n")
    assert discover(tmp_path, {}) is None


@pytest.fixture
def refuse(monkeypatch):
    """Has the kernel refuse to open some device nodes."""
    real_open = os.open

    def refuse(code, *names):
        def open_unless_refused(path, *args, **options):
            if os.path.basename(path) in names:
                raise OSError(code, os.strerror(code))
            return real_open(path, *args, **options)

        monkeypatch.setattr(os, "access", lambda path, mode: os.path.basename(path) not in names)
        monkeypatch.setattr(os, "open", open_unless_refused)

    return refuse


@pytest.mark.parametrize(("code", "left"), [(errno.EPERM, [1, 3]), (errno.EACCES, [0, 1, 2, 3])])
def test_a_device_is_left_out_for_its_cgroup_but_not_for_its_mode(tmp_path, refuse, code, left):
    make_tree(tmp_path)
    refuse(code, "neuron0", "neuron2")
    assert [device.index for device in discover(tmp_path, {}, ask_tool=False).devices] == left


def test_a_job_that_is_denied_every_device_is_told_so(tmp_path, refuse):
    make_tree(tmp_path, devices=range(2))
    refuse(errno.EPERM, "neuron0", "neuron1")
    assert discover(tmp_path, {}) is None
    assert "cgroup denies it devices 0-1" in why_none(tmp_path)


def test_a_container_without_devices_is_told_to_pass_them(tmp_path):
    assert discover(make_tree(tmp_path, nodes=False), {}) is None
    assert "--device" in why_none(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("sys/devices/virtual/dmi/id/product_name", "trn1.2xlarge", "driver is not loaded"),
        ("dev/neuron0", "", "the driver doesn't describe it"),
    ],
)
def test_a_broken_driver_is_an_error(tmp_path, name, text, complaint):
    write(tmp_path, name, text)
    with pytest.raises(DriverError, match=f"{complaint}.*modprobe"):
        discover(tmp_path, {})


_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("pid"), inner),
    max_leaves=4,
)
_FIELDS = st.sampled_from(
    ["neuron_device", "nc_count", "connected_to", "neuroncore_ids", "neuron_processes"]
)


@given(st.dictionaries(_FIELDS, _VALUES))
def test_any_json_is_read_or_refused(fields):
    with contextlib.suppress(neuron_ls.ToolError):
        (device,) = neuron_ls.parse(
            json.dumps([{"neuron_device": 0, "nc_count": 2, **fields}])
        ).values()
        assert device.logical_cores >= 1


@pytest.mark.parametrize(
    ("instance", "devices", "cores", "first_links"),
    [
        ("inf1.xlarge", 1, 4, ()),
        ("inf1.6xlarge", 4, 16, (1,)),
        ("inf1.24xlarge", 16, 64, (1, 15)),
        ("inf2.8xlarge", 1, 2, ()),
        ("inf2.24xlarge", 6, 12, (1,)),
        ("inf2.48xlarge", 12, 24, (1, 11)),
        ("trn1.2xlarge", 1, 2, ()),
        ("trn1n.32xlarge", 16, 32, (1, 3, 4, 12)),
        ("trn2.3xlarge", 1, 4, ()),
        ("trn2u.48xlarge", 16, 64, (1, 3, 4, 12)),
        ("trn3e.24xlarge", 4, 16, (1, 2, 3)),
        ("trn3.48xlarge", 16, 64, tuple(range(1, 16))),
    ],
)
def test_simulated_hosts_have_the_documented_shapes(
    tmp_path, instance, devices, cores, first_links
):
    host.build(instance, tmp_path / "root")
    found = discover(tmp_path / "root", {})
    assert (len(found.devices), cores_of(found)) == (devices, tuple(range(cores)))
    assert (found.devices[0].links, found.tool_problem) == (first_links, None)


def test_the_sdk_release_comes_from_the_runtime_before_the_tag():
    runtime = {"aws-neuronx-runtime-lib": "2.33.10.0-ac18d186d"}
    assert sdk_release("private:latest", runtime) == "2.31"
    assert sdk_release("x:0.16.0-neuronx-py312-sdk2.31.1-ubuntu24.04", runtime) == "2.31.1"
    assert sdk_release("x:sdk2.20.0", runtime) == "2.31"
    assert sdk_release("private:latest", {}) is None


@pytest.mark.parametrize(
    ("driver", "runtime", "family", "conflicts"),
    [
        ("2.29.0.0", "2.32.31.0", "trn1", True),
        ("2.29.0.0", "2.33.10.0", "trn1", False),
        ("2.26.5.0", "2.32.31.0", "inf2", True),
        ("2.27.4.0", "2.27.23.0", "trn1", False),
        ("2.19.64.0", "2.24.53.0", "trn2", True),
        ("2.19.64.0", "2.24.53.0", "trn1", False),
        (None, "2.24.53.0", "trn2", False),
    ],
)
def test_known_conflicts(driver, runtime, family, conflicts):
    assert bool(known_conflict(driver, runtime, family)) == conflicts

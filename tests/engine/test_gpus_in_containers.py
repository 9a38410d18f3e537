"""A container gets the leased GPUs from NVIDIA's toolkit, and no others.

The GPUs are the simulator's. The toolkit is the stand-in in ci/engine, or else a CDI file.
"""

import shlex

import pytest
from support import toolkit

from pytest_neuron import HTTPServer, Job, NeuronError
from pytest_neuron.errors import InputError
from pytest_neuron.runtimes.docker import gpus

LOOK = ["sh", "-c", "echo sees /dev/nvidia[0-9]* as $CUDA_VISIBLE_DEVICES."]
SERVE = "import chip, http.server as h; chip.claim(); h.test(h.SimpleHTTPRequestHandler)"


@pytest.fixture
def harness(harness_for, engine):
    return harness_for(sim="p5.48xlarge", runtime="docker")


@pytest.fixture
def env(harness, engine, monkeypatch):
    """The variables of a container that the toolkit can serve."""
    return toolkit.install(harness.root, engine, monkeypatch)


@pytest.fixture
def legacy(images):
    """An image that asks for every GPU, as CUDA's do."""
    return images.for_gpus(images.derive(images.bare, env={"NVIDIA_VISIBLE_DEVICES": "all"}))


def nodes_of(devices):
    return " ".join(sorted(node.in_a_container for node in devices.nodes))


@pytest.mark.every_engine
def test_a_server_gets_the_leased_gpus_by_their_uuids(harness, legacy, env, engine):
    command = ["sh", "-c", f'{LOOK[2]}; exec python3 -c "$0" $1', SERVE, "{port}"]
    spec = HTTPServer(command, image=legacy, ready_path="/", cores="2-3", env=env)
    server = harness.launch(spec)
    server.assert_cores_in_use()
    launch = harness.launched
    assert f"sees {nodes_of(launch.devices)} as 0,1." in server.logs

    first, second = launch.devices.uuids
    flags = ["--gpus", f'"device={first},{second}"']
    if toolkit.CDI_FOLDER:
        flags = ["--device", f"nvidia.com/gpu={second}"]
    assert shlex.join(flags) in launch.as_script()
    portable = launch.as_portable_script()
    assert "--gpus 2" in portable
    assert first not in portable
    server.stop()
    server.assert_cores_released()


@pytest.mark.every_engine
def test_a_test_s_own_container_gets_them_too(harness, legacy, env):
    stack = harness.lease((5,))
    container = harness.backend.make_container(stack, legacy, "sleep 60").with_envs(**env)
    with pytest.raises(InputError, match="device_requests is refused"):
        container.with_kwargs(device_requests=[{"Count": -1}])
    container.with_kwargs(init=True).start()
    seen = container.exec(LOOK).output.decode()
    assert seen == f"sees {nodes_of(container._devices)} as 0.\n"


def test_with_no_cores_it_sees_none_even_under_nvidia_s_runtime(harness, legacy, env, engine):
    options = {"runtime": "nvidia"}
    unguarded = engine.client.containers.run(
        legacy, LOOK, environment=env, remove=True, network_mode="none", **options
    )
    assert unguarded.count(b"/dev/nvidia") == 8
    job = Job(LOOK, image=legacy, cores=0, env=env, docker=options)
    assert "sees /dev/nvidia[0-9]* as ." in harness.run(job).logs


def test_nothing_runs_on_the_wrong_gpu(harness, legacy, env, monkeypatch):
    every = gpus.DeviceRequest(count=-1, capabilities=[["gpu"]])
    monkeypatch.setattr(gpus, "request_for", lambda *_: every)
    with pytest.raises(NeuronError, match="the wrong GPUs: it got /dev/nvidia0, /dev/n") as caught:
        harness.run(Job(LOOK, image=legacy, cores=1, env=env))
    assert "sees" not in caught.value.result.logs


@pytest.mark.every_engine
def test_an_engine_without_the_toolkit_says_how_to_get_it(harness, legacy, monkeypatch):
    monkeypatch.setattr(gpus, "are_real", lambda leased: bool(leased.nodes))
    unknown = gpus.DeviceRequest(driver="cdi", device_ids=["nvidia.com/gpu=GPU-absent"])
    monkeypatch.setattr(gpus, "request_for", lambda *_: unknown)
    with pytest.raises(NeuronError, match=r"(?s)can't give a container GPU \d.*Container Toolkit"):
        harness.run(Job(LOOK, image=legacy, cores=1))


@pytest.mark.parametrize("cores", [0, 1])
@pytest.mark.parametrize(
    "options", [{"device_requests": [{"Count": -1}]}, {"devices": ["nvidia.com/gpu=all"]}]
)
def test_a_spec_s_own_request_is_refused(harness, legacy, options, cores):
    with pytest.raises(InputError, match="GPUs come from the lease"):
        harness.run(Job(LOOK, image=legacy, cores=cores, docker=options))

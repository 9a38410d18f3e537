"""The Docker runtime against a real engine."""

import os
import re
import stat
import subprocess

import pytest
from support.waiting import locked_slots

from pytest_neuron import TGI, VLLM, HTTPServer, LoadError, NeuronError
from pytest_neuron.runtimes.docker import images as pulling
from pytest_neuron.runtimes.docker.connection import DockerConnection

SERVE = "exec python3 -u -m http.server -d /tmp {port}"
# It refuses to start unless the image's core range has been removed.
NATIVE = pytest.param("native", marks=pytest.mark.every_engine)
# No resolver takes a label of over 63 letters, so this can't be dialled even if a guard fails.
NO_HOST = "x" * 64 + ".invalid"


@pytest.fixture
def harness(harness_for, engine):
    return harness_for("trn2.3xlarge", runtime="docker")


def shell(images, script, **options):
    return HTTPServer(["sh", "-c", script], image=images.bare, ready_path="/", **options)


def container_of(harness, engine):
    (found,) = engine.containers_under(harness.owner.id)
    return engine.quick.inspect_container(found["Id"])


@pytest.mark.parametrize("flavor", ["nxdi", NATIVE, "optimum", "upstream", "neuron"])
def test_each_flavor_is_read_from_its_image_pinned_and_stopped_gracefully(
    harness, images, engine, flavor
):
    kind = TGI if flavor == "neuron" else VLLM
    # An image's own range must not survive, least of all where it is fatal.
    image = images.imitation(flavor, env={"NEURON_RT_VISIBLE_CORES": "0"})
    server = harness.launch(kind("org/m", image=image, cores="2-3", batch_size=4))
    assert server.flavor == flavor
    server.assert_selected(batch_size=4, tensor_parallel=2)
    server.assert_cores_in_use()
    assert {slot for _, slot in locked_slots(harness.root)} == {4, 5, 6, 7}
    server.stop()
    server.assert_cores_released()
    assert (server.exit_code, "Shutting down" in server.logs) == (0, True)
    assert not engine.containers_under(harness.owner.id)
    assert harness.emitted("ImageUsed")[0].record["sdk"] == "2.31"


@pytest.mark.parametrize("command", ["vllm serve m FLAGS", "[sh, -c, 'vllm serve m FLAGS; true']"])
@pytest.mark.usefixtures("_compose")
def test_a_deployed_command_stops_gracefully_behind_an_entrypoint_that_swallows_sigterm(
    harness, images, short_tmp, command
):
    command = command.replace("FLAGS", "--port 9000 --max-num-seqs 2 --no-enable-prefix-caching")
    (short_tmp / "compose.yaml").write_text(
        f"services:\n  llm:\n    image: {images.imitation('nxdi')}\n    command: {command}\n"
        "    shm_size: 128m\n    ulimits: {nofile: 999}\n    cap_add: [IPC_LOCK]\n"
    )
    with harness.launch(VLLM.from_compose(short_tmp)) as server:
        server.assert_batch_size(2)
    assert (server.exit_code, "Shutting down" in server.logs) == (0, True)


@pytest.mark.parametrize("workdir", [None, "/tmp"])
def test_optimum_takes_variables_with_or_without_its_relative_entrypoint(harness, images, workdir):
    spec = VLLM(
        "m", image=images.imitation("optimum"), env={"SM_ON_BATCH_SIZE": 2}, workdir=workdir
    )
    harness.launch(spec).assert_batch_size(2)


def test_a_key_that_the_plugin_cannot_know_ends_the_wait(harness, images):
    command = ["sh", "-c", "VLLM_API_KEY=$$ vllm serve m --no-enable-prefix-caching"]
    with pytest.raises(LoadError, match=r"(?s)refuses the plugin's requests.*VLLM_API_KEY"):
        harness.launch(VLLM("m", image=images.imitation("nxdi"), command=command))


def test_a_flavor_is_remembered_by_image_id(harness_for, images, monkeypatch):
    spec = VLLM("m", image=images.imitation("upstream"), cores=1)
    harness_for(runtime="docker").launch(spec)
    monkeypatch.delattr(pulling, "list_packages")
    assert harness_for(runtime="docker").launch(spec).flavor == "upstream"


@pytest.mark.parametrize(
    ("packages", "complaint"),
    [
        (
            {"vllm": "0.9.0.dev0", "neuronx-distributed-inference": "0.6"},
            "retired fork.*HTTPServer",
        ),
        ({"vllm": "0.16.0", "neuronx-cc": "2.26"}, "no plugin that is known.*flavor="),
        ({}, "holds no vLLM.*flavor='nxdi'"),
        (
            {"vllm": "0.24.0", "vllm-neuron": "0.24.0.1.1.0"},
            "(?s)can't run on this chip.*host is trn1",
        ),
    ],
)
def test_an_image_that_cannot_be_launched_is_refused_at_once(
    harness_for, images, packages, complaint
):
    with pytest.raises(NeuronError, match=complaint):
        harness_for(runtime="docker").launch(VLLM("m", image=images.imitation("nxdi", packages)))


@pytest.mark.every_engine
def test_a_program_that_the_image_lacks_is_named(harness, images):
    with pytest.raises(LoadError) as caught:
        harness.launch(HTTPServer(["absent", "{port}"], image=images.bare))
    assert caught.value.diagnosis.cause == "missing-dependency"


@pytest.mark.every_engine
def test_the_reason_why_the_engine_could_not_start_it_comes_first(harness, images):
    with pytest.raises(LoadError, match="could not be started") as caught:
        harness.launch(HTTPServer(["absent", "{port}"], image=images.bare, docker={"init": False}))
    first_line = str(caught.value).splitlines()[0]
    assert "executable file not found" in first_line
    assert "create failed" not in first_line


@pytest.mark.every_engine
def test_a_container_that_ignores_sigterm_is_removed_and_is_no_leak(harness, images, engine):
    container = harness.backend.make_container(harness.lease(1), images.bare, "sleep 600")
    container.start()  # as pid 1, which ignores SIGTERM
    assert harness.end() == []
    assert not engine.containers_under(harness.owner.id)


def test_a_local_model_is_mounted_read_only(harness, images, engine, short_tmp):
    (model := short_tmp / "my model").mkdir()
    harness.launch(VLLM(model, image=images.imitation("nxdi"), batch_size=2)).assert_batch_size(2)
    mounts = {mount["Source"]: mount["RW"] for mount in container_of(harness, engine)["Mounts"]}
    assert mounts[str(model)] is False


def test_an_exit_fails_the_start_with_its_code_its_log_and_a_command(harness, images, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted-token")
    with pytest.raises(
        LoadError, match=r"(?s)exited with code 3.*log ends: +last words \*\*\*"
    ) as caught:
        harness.launch(shell(images, "echo last words $HF_TOKEN >&2; exit 3 # {port}"))
    script = re.search(r"by hand: +sh (\S+)", str(caught.value))[1]
    again = subprocess.run(["sh", script], capture_output=True, text=True, timeout=120)
    assert (again.returncode, "last words planted-token" in again.stderr) == (3, True)
    with open(script) as saved:
        assert "planted-token" not in saved.read()


def test_a_kill_for_memory_is_named_from_the_engine_s_flag(harness, images):
    hog = ["python3", "-c", "b'x' * (1 << 30)", "{port}"]
    spec = HTTPServer(hog, image=images.bare, docker={"mem_limit": "48m", "memswap_limit": "48m"})
    with pytest.raises(LoadError, match="exited with code 137") as caught:
        harness.launch(spec)
    assert caught.value.diagnosis.cause == "host-out-of-memory"


@pytest.mark.every_engine
def test_a_server_that_ignores_sigterm_is_killed(harness, images):
    server = harness.launch(
        TGI("m", image=images.imitation("neuron"), env={"NEURON_SIM_FAULT": "ignore-sigterm"})
    )
    server.stop(timeout=0.1)
    server.assert_cores_released()
    assert server.exit_code == 137


@pytest.mark.every_engine
def test_files_that_a_container_caches_end_up_the_user_s(harness, images):
    script = f'echo x > "$HF_HUB_CACHE/weights"; chmod 600 "$HF_HUB_CACHE/weights"; {SERVE}'
    harness.launch(shell(images, script, docker={"user": "4321"})).stop()
    assert (harness.settings.cache_dir / "models/weights").stat().st_uid == os.getuid()
    assert stat.S_IMODE(harness.settings.cache_dir.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        (
            "unix:///nowhere/docker.sock",
            "no Docker engine answers at unix:///nowhere.*--neuron-runtime=process",
        ),
        (f"ssh://user@{NO_HOST}", "not on this host"),
        (f"tcp://{NO_HOST}:2375", "not on this host"),
    ],
    ids=["absent", "ssh", "tcp"],
)
def test_no_engine_or_one_elsewhere(monkeypatch, address, complaint):
    monkeypatch.setenv("DOCKER_HOST", address)
    with pytest.raises(NeuronError, match=complaint):
        DockerConnection()


@pytest.mark.every_engine
def test_neuron_container_keeps_its_cores_whatever_is_built_on_it(runs, images, engine):
    runs.write(
        f"""
        import requests
        from testcontainers.core.wait_strategies import LogMessageWaitStrategy
        SERVE = ["python3", "-uc", "import chip, http.server as h; print(chip.claim()); h.test()"]

        @pytest.mark.neuron(cores="5-5")
        def test_it(neuron_container, neuron_lease, neuron_launch):
            container = neuron_container({images.bare!r}, SERVE).with_exposed_ports(8000)
            container.with_kwargs(shm_size="70m").with_kwargs(labels={{"mine": "yes"}})
            with pytest.raises(NeuronError, match="privileged"):
                container.with_kwargs(privileged=True)
            container.waiting_for(LogMessageWaitStrategy("Serving").with_poll_interval(0.05)).start()
            assert container.get_logs()[0].startswith(b"[1]")
            url = f"http://{{container.get_container_host_ip()}}:{{container.get_exposed_port(8000)}}"
            assert url.startswith("http://127.0.0.1:") and requests.get(url).status_code == 501
            details = container.get_wrapped_container().attrs
            assert details["HostConfig"]["PortBindings"]["8000/tcp"][0]["HostIp"] == "127.0.0.1"
            tell("tag", details["Config"]["Labels"]["pytest-neuron.tag"])
            with pytest.raises(NeuronError, match="something already runs there"):
                neuron_container({images.bare!r}, SERVE).start()
            with pytest.raises(NeuronError, match="in use; stop what runs there"):
                neuron_launch(VLLM("m", cores=1))
            with pytest.raises(AssertionError, match="still runs"):
                neuron_lease.assert_cores_released()
        """
    )
    runs.run_apart("--neuron-require").assert_outcomes(passed=1)
    assert not engine.containers_under(runs.hear("tag"))

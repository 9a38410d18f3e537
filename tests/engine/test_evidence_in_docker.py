"""What a container leaves for a bug report."""

import contextlib
import socket
import subprocess

import pytest
from support.compiles import LAYOUTS, kept_in

from pytest_neuron import HTTPServer, LoadError


@pytest.fixture
def harness(harness_for, engine, tmp_path):
    return harness_for("trn2.3xlarge", runtime="docker", report=tmp_path / "report.json")


@pytest.mark.parametrize("layout", [pytest.param("nxd", marks=pytest.mark.every_engine), "cached"])
def test_a_failed_compile_s_files_outlast_the_container(harness, images, layout):
    script, files = LAYOUTS[layout]
    env = {"HF_TOKEN": "planted-token", "PORT": "{port}"}
    with pytest.raises(LoadError):
        harness.launch(HTTPServer(["sh", "-c", script], image=images.bare, env=env))
    assert kept_in(harness.settings.log_dir)[0] == files


def test_a_long_log_keeps_its_end(harness, images):
    write = "open('/tmp/log-neuron-cc.txt', 'w').write('line\\n' * 5_000_000 + 'the end')"
    fail = "print('Diagnostic logs stored in /tmp/log-neuron-cc.txt'); exit(1)"
    spec = HTTPServer(["python3", "-c", f"{write}; {fail}", "{port}"], image=images.bare)
    with pytest.raises(LoadError):
        harness.launch(spec)
    (log,) = kept_in(harness.settings.log_dir)[0].values()
    assert (log[:5], log[-7:], len(log) <= 8 << 20) == ("line\n", "the end", True)


def test_the_scripts_repeat_a_request_with_no_plugin(harness, images, engine):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = "echo $WORD$NEURON_COMPILE_CACHE_URL > /a; exec python3 -m http.server {port}"
    env = {"WORD": "it's here"}
    spec = HTTPServer(["sh", "-c", serve], image=images.bare, port=port, ready_path="/", env=env)
    server = harness.launch(spec)
    assert server.get("/a").text.startswith("it's here/")
    harness.supervisor.diagnostics.keep_log()
    server.stop()

    folder = harness.supervisor.log.path.parent
    with subprocess.Popen(["sh", folder / "serve.sh"], stderr=subprocess.DEVNULL) as again:
        try:
            sent = subprocess.run(
                ["sh", folder / "requests.sh"], capture_output=True, text=True, timeout=300
            )
        finally:
            for container in engine.quick.containers(filters={"ancestor": images.bare}):
                if f"http.server {port}" in container["Command"]:
                    engine.quick.kill(container["Id"])
            with contextlib.suppress(subprocess.TimeoutExpired):
                again.wait(60)
            again.kill()
    assert sent.stdout == "it's here\n"


def test_the_script_names_real_devices_as_any_host_has_them(
    harness_for, host_with_nodes, images, engine, tmp_path
):
    harness = harness_for(root=host_with_nodes, runtime="docker", report=tmp_path / "report.json")
    with pytest.raises(LoadError):
        harness.launch(HTTPServer(["sh", "-c", "exit 1 # {port}"], image=images.bare, cores="4-5"))
    script = harness.supervisor.log.path.with_name("serve.sh").read_text()
    assert "--device /dev/neuron0" in script
    assert "NEURON_RT_VISIBLE_CORES=0-1" in script
    assert f"id was {harness.launched.image.id}" in script
    assert " -v " not in script

"""What one real GPU can show. Each check also runs on the fake library, with a stand-in PyTorch.

`pytest -m gpu -rP` prints the readings. Where they differ from the fake's, correct the fake.
"""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from support.gpus import SIMULATOR, serving_after
from support.waiting import eventually, is_running

from pytest_neuron.core.accelerators import IDLE_GPU_BYTES, NVIDIA
from pytest_neuron.hardware.choice import hardware_at
from pytest_neuron.hardware.nvidia.discovery import open_nvml
from pytest_neuron.hardware.paths import HostPaths
from pytest_neuron.leasing.ledger import Ledger

pytestmark = pytest.mark.slow

TAKE = "import torch; held = torch.ones(1 << 20, device='cuda')"
HOLD = f"{TAKE}; print('holding', flush=True); input()"
SEEN = """
import torch
print(*(torch.cuda.get_device_properties(n).uuid for n in range(torch.cuda.device_count())))
"""


class OneGpu:
    """The host's first idle GPU, and runs that may use only that."""

    def __init__(self, root, runs, at_end):
        self.paths = HostPaths(root, runs.folder / "state" / "nvidia", accelerator=NVIDIA)
        self._runs = runs
        self._at_end = at_end
        hardware = hardware_at(self.paths)
        inventory = hardware.discover(os.environ, True)
        if inventory is None:
            pytest.skip(f"needs a GPU: {hardware.why_none()}")
        self.driver = at_end.enter_context(contextlib.closing(hardware.open_driver(inventory, ())))
        idle = [one.device for one in self.driver.read(inventory.slots) if not one.is_busy]
        if not idle:
            pytest.skip("needs an idle GPU")
        self.device = idle[0]
        runs.host_flags = [
            "--neuron-accelerator=nvidia",
            f"--neuron-root={root}",
            f"--neuron-devices={self.device.index}",
            "--neuron-runtime=process",
        ]

    def read(self):
        return self.driver.read(self.device.slots)[0]

    def python(self, source, visible=None):
        if visible is None:
            visible = self.device.uuid
        env = os.environ | {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        child = subprocess.Popen([sys.executable, "-c", source], env=env, **pipes)
        self._at_end.enter_context(child)
        self._at_end.callback(child.kill)
        return child

    def holder(self):
        child = self.python(HOLD)
        assert child.stdout.readline() == "holding\n"
        return child

    def write(self, tests):
        """`spec(source)` is a server that runs the source first."""
        self._runs.write(
            f"pytestmark = pytest.mark.neuron(family='nvidia')\n"
            f"TAKE, HOLD, SERVE = {(TAKE, HOLD, serving_after('FIRST'))!r}\n"
            "def spec(source=TAKE):\n"
            "    command = [sys.executable, '-c', SERVE.replace('FIRST', source), '{port}']\n"
            "    return HTTPServer(command, cores=1, ready_path='/')\n" + textwrap.dedent(tests)
        )


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, runs, monkeypatch):
    if request.param == "fake":
        root = request.getfixturevalue("root")
        stand_ins = Path(__file__).with_name("stand_ins")
        (runs.folder / "chip.py").symlink_to(f"{SIMULATOR}/chip.py")
        monkeypatch.setenv("PYTHONPATH", f"{stand_ins}:{runs.folder}")
    elif importlib.util.find_spec("torch"):
        root = Path("/")
    else:
        pytest.skip("needs a GPU, and PyTorch")
    with contextlib.ExitStack() as at_end:
        yield OneGpu(root, runs, at_end)


def test_every_call_answers_as_the_fake_does(gpu):
    gpu.holder()
    with contextlib.closing(open_nvml(gpu.paths)) as nvml:
        survey = nvml.ask(survey=True)
        reading = nvml.ask(read=[gpu.device.uuid])[gpu.device.uuid]
    print(json.dumps([survey, reading], indent=1))
    assert re.fullmatch(r"[0-9]+(\.[0-9]+)+", survey["driver"])
    for facts in survey["gpus"]:
        assert re.fullmatch(r"GPU-[0-9a-f-]{36}", facts["uuid"])
        assert re.fullmatch(r"[0-9A-F]{8}:[0-9A-F]{2}:[0-9A-F]{2}\.[0-7]", facts["bus"])
        assert (gpu.paths.root / f"dev/nvidia{facts['minor']}").exists()
    assert (reading["errors"], reading["absent"], reading["xids"]) == ({}, {}, [])
    assert reading["hears_xids"]
    assert len(reading["pids"]) == 1


@pytest.mark.parametrize("how", ["exit", "SIGKILL"])
def test_memory_tells_a_holder_from_an_idle_gpu(gpu, how):
    idle = [gpu.read().memory for _ in range(50)]
    holder = gpu.holder()
    held = gpu.read().memory
    began = time.monotonic()
    if how == "exit":
        holder.communicate("\n")
    else:
        holder.kill()
    eventually(lambda: not gpu.read().is_busy)
    seconds = time.monotonic() - began
    print(f"idle {min(idle)} to {max(idle)} bytes, held {held}, back {seconds:.2f} s after {how}")
    assert 2 * max(idle) < IDLE_GPU_BYTES < held / 2


def test_from_another_pid_namespace_the_gpu_is_still_seen_busy(gpu, runs):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    if os.geteuid():
        unshare += ["--user", "--map-root-user"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs leave to make a pid namespace")
    holder = gpu.holder()
    status = [sys.executable, "-m", "pytest_neuron.cli", "status", "--json", *runs.flags]
    seen = json.loads(subprocess.run([*unshare, *status], capture_output=True).stdout)
    (inside,) = [core for core in seen["cores"] if core["core"] == gpu.device.index]
    listed = [process.pid for process in gpu.read().processes]
    print(f"the holder is {holder.pid}; listed outside: {listed}; inside: {inside['holder']}")
    assert inside["state"] == "busy"
    assert listed == [holder.pid]


def test_pytorch_is_pinned_by_index_by_uuid_and_by_nothing(gpu):
    def seen_with(visible):
        child = gpu.python(SEEN, visible)
        uuids = child.communicate()[0].split()
        assert child.returncode == 0
        return [f"GPU-{uuid}" for uuid in uuids]

    assert seen_with(str(gpu.device.place_on_bus)) == [gpu.device.uuid]
    assert seen_with(gpu.device.uuid) == [gpu.device.uuid]
    assert seen_with("") == []


def test_a_server_waits_for_an_outsider_and_is_then_seen_to_come_and_go(gpu, runs):
    gpu.write("""
        def test_it(neuron_launch):
            server = neuron_launch(spec())
            server.assert_cores_in_use()
            server.stop()
            server.assert_cores_released()
        """)
    holder = gpu.holder()
    run = runs.start()
    (block,) = eventually(lambda: Ledger(gpu.paths.state_dir).peek().blocks)
    assert block.kind == "foreign"
    holder.kill()
    output = run.communicate()[0]
    assert run.returncode == 0, output


def test_a_detached_child_that_keeps_the_gpu_is_a_leak(gpu, runs):
    # It has none of the plugin's variables, no stamp and no parent, so only the driver shows it.
    gpu.write("""
        DETACH = '''
        import resource, subprocess
        resource.setrlimit(10, (0, resource.getrlimit(10)[1]))
        env = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
        hold = %r.replace("input()", "import time; time.sleep(600)")
        start = "import subprocess, sys; print(subprocess.Popen(sys.argv[1:]).pid, flush=True)"
        command = [sys.executable, "-c", start, sys.executable, "-c", hold]
        child = subprocess.Popen(command, env=env, stdout=-1, start_new_session=True)
        lines = sorted([child.stdout.readline(), child.stdout.readline()])
        open(%r, "wb").write(lines[0])
        ''' % (HOLD, str(HERE / "child.told"))

        def test_it(neuron_launch):
            neuron_launch(spec(DETACH))
        """)
    result = runs.run("--neuron-release-timeout=0")
    child = runs.hear("child")
    os.kill(child, signal.SIGKILL)
    assert result.ret == 1
    result.stdout.fnmatch_lines([f"*did not release GPU {gpu.device.index}: *pid {child}*"])


def test_two_workers_take_turns(gpu, runs):
    gpu.write("""
        @pytest.mark.parametrize("turn", range(2))
        def test_it(neuron_launch, turn):
            (HERE / "in-use").mkdir()
            neuron_launch(spec()).assert_cores_in_use()
            (HERE / "in-use").rmdir()
        """)
    runs.run_apart("-n2").assert_outcomes(passed=2)


def test_the_watchdog_frees_the_gpu_of_a_killed_run(gpu, runs):
    gpu.write("""
        def test_it(neuron_launch):
            neuron_launch(spec(f"{TAKE}; open({str(HERE / 'pid')!r}, 'w').write(str(os.getpid()))"))
            tell("server", int((HERE / "pid").read_text()))
            hear("the end")
        """)
    run = runs.start()
    server = runs.hear("server")
    assert gpu.read().is_busy
    run.kill()
    ledger = Ledger(gpu.paths.state_dir)
    eventually(lambda: not ledger.peek().owners)
    assert (ledger.peek().blocks, is_running(server), gpu.read().is_busy) == ([], False, False)

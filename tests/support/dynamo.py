"""Real Dynamo, in an image. Its ZeroMQ ports listen on every address, so never on the host."""

from pytest_neuron import HTTPServer
from support.images import CHECKOUT, _shim

# The mocker has no engine, so this takes the simulated cores for it.
_ON_CORES = """import chip, runpy
held = chip.claim()
runpy.run_module("dynamo.mocker", run_name="__main__")
"""
MOCKER = "python -m mocker_on_cores --model-path /model --model-name org/smol"


def image_of(images, servers):
    base, env = images._real(servers / "dynamo")
    files = _shim() | {"/shim/mocker_on_cores.py": _ON_CORES}
    return images.derive(base, files, env | {"HF_HUB_OFFLINE": "1"})


def image_with_the_tokenizer(images, servers):
    """For a pod, which can't mount the model's folder."""
    settings = sorted((servers / "models/smol").glob("*.json"))
    files = {f"/model/{path.name}": path.read_bytes() for path in settings}
    return images.with_file_tools(images.derive(image_of(images, servers), files))


def workers_that_answer(group):
    request = {"model": group.model, "prompt": "Hi", "nvext": {"extra_fields": ["worker_id"]}}
    reply = group.post("/v1/completions", json=request | {"max_tokens": 2})
    return reply.json()["nvext"]["worker_id"]


def mocker(image, servers, args="", **options):
    """It needs only the model's tokenizer, and its text is random."""
    return HTTPServer(
        f"{MOCKER} {args}",
        image=image,
        volumes={servers / "models/smol": "/model:ro"},
        **{"cores": 1, "load_timeout": 90} | options,
    )


def image_with_tensorrt(images, servers, **env):
    """Dynamo's real worker for TensorRT-LLM, over a stand-in for the engine."""
    sources = sorted((CHECKOUT / "ci/servers/tensorrt_stand_in").glob("*.py"))
    files = {f"/shim/{path.name}": path.read_text() for path in sources}
    env["DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS"] = "0"
    return images.for_gpus(images.derive(image_of(images, servers), files, env))

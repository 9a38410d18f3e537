"""How TorchServe is started in SageMaker's `serve` mode, where variables are the only settings."""

from __future__ import annotations

import os

from pytest_neuron.core.launch import Launch
from pytest_neuron.errors import InputError
from pytest_neuron.kinds import flags
from pytest_neuron.kinds.torchserve.fields import TorchServeFields
from pytest_neuron.kinds.torchserve.plan import Plan, Wanted

MODEL_FOLDER = "/opt/ml/model"
# Setting any one of these applies all five, with defaults that replace the server's own.
_PER_MODEL = (
    "SAGEMAKER_TS_BATCH_SIZE",
    "SAGEMAKER_TS_MAX_BATCH_DELAY",
    "SAGEMAKER_TS_MIN_WORKERS",
    "SAGEMAKER_TS_MAX_WORKERS",
    "SAGEMAKER_TS_RESPONSE_TIMEOUT",
)
_DEFAULT_WORKERS = "SAGEMAKER_MODEL_SERVER_WORKERS"
_USUAL_RESPONSE_TIMEOUT = "120"


def plan(spec: TorchServeFields, launch: Launch) -> Plan:
    """Fill in the launch."""
    wanted = Wanted(str(spec.model), staged_at=_stage_model(spec, launch))
    their_port = flags.number(launch.env.get("SAGEMAKER_BIND_TO_PORT"))
    port = launch.port(their_port or spec.port or 8080)
    launch.env["SAGEMAKER_BIND_TO_PORT"] = str(port)
    words = [*(spec.command or ["serve"]), *spec.args]
    launch.command = [launch.seen(str(word)) for word in words]
    launch.keep_entrypoint = True
    set_variables(spec, launch)
    return Plan(
        wanted,
        port,
        management_port=port,
        name="model",
        workers=_workers(launch),
        batch_size=flags.number(launch.variable("SAGEMAKER_TS_BATCH_SIZE")),
    )


def set_variables(spec: TorchServeFields, launch: Launch) -> None:
    """Give the toolkit the spec's settings."""
    if spec.workers:
        launch.env[_DEFAULT_WORKERS] = str(spec.workers)
    elif spec.pin_workers:
        launch.set_default(_DEFAULT_WORKERS, 1)  # and not one for each CPU
    if spec.batch_size:
        if not _has_per_model_settings(launch):
            _keep_what_a_batch_size_resets(launch)
        launch.env["SAGEMAKER_TS_BATCH_SIZE"] = str(spec.batch_size)
    if spec.workers and _has_per_model_settings(launch):
        _set_workers(launch, spec.workers)


def _stage_model(spec: TorchServeFields, launch: Launch) -> str:
    """Put the model where the toolkit looks for it, and return that place."""
    model = str(spec.model)
    local = launch.on_host(model)
    if local and not local.is_dir():
        raise InputError(f"SageMaker mode serves an unpacked folder, and {local} is a file")
    if not launch.image:
        # The toolkit serves SAGEMAKER_BASE_DIR/model.
        link = f"{launch.workspace}/model"
        if launch.starts_its_server:
            os.symlink(local or model, link)
        launch.env["SAGEMAKER_BASE_DIR"] = launch.workspace
        return link
    if model == MODEL_FOLDER and (not local or launch.in_volume(model) or spec.command):
        return MODEL_FOLDER  # the image or a volume has it
    if not local:
        raise InputError(f"the model folder {model} does not exist")
    return launch.mount(local, MODEL_FOLDER)


def _has_per_model_settings(launch: Launch) -> bool:
    return any(launch.variable(name) is not None for name in _PER_MODEL)


def _keep_what_a_batch_size_resets(launch: Launch) -> None:
    """The toolkit would fall to one worker, and to 60 s for a reply and for a load."""
    timeout = launch.variable("TS_DEFAULT_RESPONSE_TIMEOUT") or _USUAL_RESPONSE_TIMEOUT
    launch.env["SAGEMAKER_TS_RESPONSE_TIMEOUT"] = timeout
    # TorchServe reads 0 as its default number.
    _set_workers(launch, _default_workers(launch) or 0)


def _set_workers(launch: Launch, workers: int) -> None:
    launch.env["SAGEMAKER_TS_MIN_WORKERS"] = str(workers)
    launch.env["SAGEMAKER_TS_MAX_WORKERS"] = str(workers)


def _default_workers(launch: Launch) -> int | None:
    """TorchServe's own variable beats the config file that the toolkit writes."""
    stated = launch.variable("TS_DEFAULT_WORKERS_PER_MODEL") or launch.variable(_DEFAULT_WORKERS)
    return flags.number(stated)


def _workers(launch: Launch) -> int | None:
    if not _has_per_model_settings(launch):
        return _default_workers(launch)
    stated = flags.number(launch.variable("SAGEMAKER_TS_MIN_WORKERS") or "1")
    return stated or _default_workers(launch)

"""Stands in for `vllm serve` and `optimum-cli neuron serve`, in each of vLLM's builds."""

from __future__ import annotations

import sys
import traceback
from argparse import Namespace

from pytest_neuron.simulator import chip, optimum, optimum_export, vllm_arguments, vllm_builds
from pytest_neuron.simulator.arguments import Parser
from pytest_neuron.simulator.standin import (
    begin,
    drain,
    is_missing_folder,
    listen,
    load_weights,
    refusal,
    say,
    serve_forever,
)
from pytest_neuron.simulator.vllm_api import VERSION, Api
from pytest_neuron.simulator.vllm_builds import DEFAULT_BATCH_SIZE, Loaded, log

_LOADERS = {
    "nxdi": vllm_builds.load_nxdi,
    "native": vllm_builds.load_native,
    "optimum": optimum.load,
    "upstream": vllm_builds.load_upstream,
}


def main(flavor: str, words: list[str]) -> None:
    if flavor == "optimum" and words[:2] == ["export", "neuron"]:
        optimum_export.main(words[2:])
        return
    options = _parse(flavor, words)
    begin(lambda: _shut_down(getattr(options, "shutdown_timeout", 0)))
    if not chip.gpu_nodes():
        log(
            "Failed to import from vllm._C with ImportError('libcuda.so.1: cannot open shared "
            "object file')",
            "WARNING",
        )
    echo = {"model": options.model, "max_num_seqs": options.max_num_seqs}
    log(f"non-default args: {echo}", process="APIServer")
    shape, buckets = _start_engine(flavor, options)

    asked = options.max_num_seqs or DEFAULT_BATCH_SIZE
    log(f"Maximum concurrency for {shape.length} tokens per request: {asked}.00x")
    # On Neuron the scheduler admits what was asked, even when a larger batch was compiled.
    max_running = min(shape.batch_size, asked)
    if flavor == "upstream":
        max_running = shape.batch_size
    logprobs = _computes_logprobs(flavor, options)
    api = Api(options, shape, max_running, logprobs, buckets, shortens_answers=flavor == "upstream")
    listen(options.host, options.port, api.route)
    say("INFO:     Application startup complete.")
    serve_forever()


def _shut_down(timeout: int) -> None:
    """With the default of 0, vLLM aborts its requests."""
    drain(timeout)
    log("Shutting down FastAPI HTTP server.", process="APIServer")


def _parse(flavor: str, words: list[str]) -> Namespace:
    if flavor == "optimum" and words[:1] != ["serve"]:
        return vllm_arguments.parse(optimum.vllm_command(words))
    if words[:1] != ["serve"]:
        Parser(prog="vllm").cannot("run any command but `vllm serve`")
    options = vllm_arguments.parse(words[1:], reads_false=flavor == "upstream")
    options.model = options.model_tag or options.model
    return options


def _computes_logprobs(flavor: str, options: Namespace) -> bool:
    if flavor == "nxdi":
        # Only an explicit null moves the sampling to the CPU.
        overrides = options.additional_config.get("override_neuron_config", {})
        return overrides.get("on_device_sampling_config", {}) is None
    if flavor == "native":
        return bool(options.no_async_scheduling)
    return flavor == "upstream"


def _start_engine(flavor: str, options: Namespace) -> Loaded:
    if is_missing_folder(options.model):
        form = "'repo_name' or 'namespace/repo_name'"
        message = f"HFValidationError: Repo id must be in the form {form}: {options.model!r}."
        sys.exit(refusal(message))
    log(f"Initializing a V1 LLM engine (v{VERSION}) with config: model={options.model!r}")
    try:
        loaded = _LOADERS[flavor](options)
        load_weights()
        if options.lora_modules and not options.enable_lora:
            raise RuntimeError(refusal("LoRA is not enabled. Use --enable-lora to enable LoRA."))
    except Exception:
        log(f"EngineCore failed to start.\n{traceback.format_exc()}", "ERROR")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    return loaded

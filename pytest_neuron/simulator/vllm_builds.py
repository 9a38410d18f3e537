"""How each build of vLLM loads a model: what it refuses, what it compiles and what it logs."""

from __future__ import annotations

import json
import math
import os
import time
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from pytest_neuron.simulator import buckets, chip
from pytest_neuron.simulator.buckets import Buckets
from pytest_neuron.simulator.compiler import compile_graph, compile_weight_layout
from pytest_neuron.simulator.standin import has_fault, refusal, saved_config, say, take_cores

DEFAULT_BATCH_SIZE = 256
# A real server takes its default length from the model, which the stand-in never reads.
DEFAULT_LENGTH = 2048
_NATIVE_DEFAULT_LENGTH = 4096
_NATIVE_TOKEN_BUDGET = 2048
# The overrides that decide NxD Inference's buckets.
_BUCKET_SETTINGS = (
    "enable_bucketing",
    "context_encoding_buckets",
    "token_generation_buckets",
    "max_context_length",
    "is_chunked_prefill",
)
_DTYPE_ALIASES = {"auto": "bfloat16", "half": "float16", "float": "float32"}


class Shape(NamedTuple):
    """What a model was compiled for."""

    batch_size: int
    length: int
    ranks: int
    dtype: str


class Loaded(NamedTuple):
    """A loaded model. One that is not compiled for several lengths has no buckets."""

    shape: Shape
    buckets: Buckets | None = None


def log(message: str, level: str = "INFO", process: str = "EngineCore_DP0") -> None:
    prefix = f"\x1b[1;36m({process} pid={os.getpid()})\x1b[0;0m"
    for line in message.splitlines():
        say(f"{prefix} {level} {time.strftime('%m-%d %H:%M:%S')} [core.py:1] {line}")


def asked_shape(options: Namespace, default_length: int = DEFAULT_LENGTH) -> Shape:
    return Shape(
        batch_size=options.max_num_seqs or DEFAULT_BATCH_SIZE,
        length=options.max_model_len or default_length,
        ranks=options.tensor_parallel_size,
        dtype=_DTYPE_ALIASES.get(options.dtype, options.dtype),
    )


def with_faults(shape: Shape) -> Shape:
    if has_fault("wrong-batch-size"):
        return shape._replace(batch_size=2 * shape.batch_size)
    return shape


def load_upstream(options: Namespace) -> Loaded:
    take_cores(cores=_gpus_for(options) if chip.gpu_nodes() else None)
    return Loaded(with_faults(asked_shape(options)))


def _gpus_for(options: Namespace) -> list[int]:
    """The CUDA build takes one GPU for each rank, and leaves the rest alone."""
    visible = chip.visible_gpus()
    ranks = options.tensor_parallel_size * options.pipeline_parallel_size
    ranks *= options.data_parallel_size
    if ranks > len(visible):
        raise ValueError(
            f"World size ({ranks}) is larger than the number of available GPUs ({len(visible)})"
        )
    return visible[:ranks]


def load_nxdi(options: Namespace) -> Loaded:
    asked = asked_shape(options)
    if options.enable_prefix_caching:
        _check_paged_cache(options, asked)
    shape = with_faults(asked)
    overrides = options.additional_config.get("override_neuron_config", {})
    shape = shape._replace(
        batch_size=overrides.get("batch_size", shape.batch_size),
        ranks=overrides.get("tp_degree", shape.ranks),
    )
    echo = {"tp_degree": shape.ranks, "batch_size": options.max_num_seqs}
    log(f"Neuron Config: {echo}", "DEBUG")

    folder = os.environ.get("NEURON_COMPILED_ARTIFACTS") or "neuron-compiled-artifacts"
    saved = saved_config(folder)
    if saved and os.path.exists(f"{folder}/model.pt"):
        return _load_artifacts(folder, saved["neuron_config"])

    log(f"Exception: [Errno 2] No such file or directory: '{folder}/neuron_config.json'", "WARNING")
    log(f"Unable to find precompiled artifacts from {folder}. Recompiling...", "WARNING")
    config = _neuron_config(shape, bool(options.enable_prefix_caching))
    config |= {name: overrides[name] for name in _BUCKET_SETTINGS if name in overrides}
    _check_buckets(config)
    _save_config(Path(folder), config)
    trace(options.model, shape)
    Path(folder, "model.pt").touch()
    say("INFO:Neuron:Sharding weights on load...")
    take_cores(shape.ranks)
    return Loaded(shape, buckets.of_nxdi(config))


def _check_buckets(config: dict[str, Any]) -> None:
    limits = [
        ("Context", "context_encoding_buckets", "max_context_length"),
        ("Token generation", "token_generation_buckets", "max_length"),
    ]
    for graph, named, limit in limits:
        largest = max(config[named] or [0])
        if largest > config[limit]:
            raise AssertionError(refusal(f"{graph} bucket {largest} should be <= {config[limit]}"))


def _check_paged_cache(options: Namespace, asked: Shape) -> None:
    if not options.block_size:
        raise AssertionError(refusal("When prefix caching is enabled, block_size must be set."))
    least = math.ceil(asked.length / options.block_size) * asked.batch_size
    if options.num_gpu_blocks_override and options.num_gpu_blocks_override < least:
        raise ValueError(refusal(f"At least {least} blocks are required"))


def _load_artifacts(folder: str, config: dict[str, Any]) -> Loaded:
    """Loads whatever is there, with no look at the flags."""
    take_cores(config["tp_degree"])
    log(f"Successfully loaded pre-compiled model artifacts from {folder}")
    shape = Shape(
        config["batch_size"], config["seq_len"], config["tp_degree"], config["torch_dtype"]
    )
    return Loaded(shape, buckets.of_nxdi(config))


def _neuron_config(shape: Shape, is_prefix_caching: bool) -> dict[str, Any]:
    return {
        "batch_size": shape.batch_size,
        "ctx_batch_size": 1,
        "tkg_batch_size": shape.batch_size,
        "seq_len": shape.length,
        "tp_degree": shape.ranks,
        "torch_dtype": shape.dtype,
        "quantize_clamp_bound": math.inf,
        "max_length": shape.length,
        "max_context_length": shape.length,
        "buckets": [shape.length],
        "enable_bucketing": True,
        "context_encoding_buckets": None,
        "token_generation_buckets": None,
        "is_prefix_caching": is_prefix_caching,
    }


def _save_config(folder: Path, config: dict[str, Any]) -> None:
    section = _worded("neuron_config", new_wording="graphs")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "neuron_config.json").write_text(json.dumps({"max_length": 20, section: config}))


def _worded(usual: str, new_wording: str) -> str:
    if has_fault("new-wording"):
        return new_wording
    return usual


def trace(model: str, shape: Shape) -> None:
    """Traces and compiles a model's graphs, as NxD's model builder does."""
    decode = _worded("token_generation_model", new_wording="decode_graph")
    inputs = {"context_encoding_model": [1, shape.length], decode: [shape.batch_size, 1]}
    say(f"INFO:Neuron:Generating HLOs for the following models: {list(inputs)}")
    for graph, size in inputs.items():
        say(
            f"INFO:Neuron:Finished generating HLO for {graph} in 0.1 seconds, input example shape "
            f"= torch.Size({size})"
        )
    compile_graph(model, *shape)
    compile_weight_layout()


def load_native(options: Namespace) -> Loaded:
    shape = with_faults(asked_shape(options, _NATIVE_DEFAULT_LENGTH))
    cores = _native_cores(options)
    if options.enable_prefix_caching and not _prefill_is_segmented(options, shape):
        message = (
            "Automatic Prefix Caching (APC) requires segmented prefill to be enabled. Pass "
            "--no-enable-prefix-caching, or a --max-num-batched-tokens below the length."
        )
        raise ValueError(refusal(message))
    take_cores(shape.ranks, cores)
    compile_graph(options.model, *shape)
    built = _native_buckets(options, shape)
    _warm_up(shape, built)
    return Loaded(shape, built)


def _native_buckets(options: Namespace, shape: Shape) -> Buckets:
    config = options.additional_config.get("neuron_config", {})
    budget = min(options.max_num_batched_tokens or _NATIVE_TOKEN_BUDGET, shape.length)
    prefill = sorted(config.get("num_batched_tokens_buckets") or buckets.doubling(128, budget))
    decode = sorted({*config.get("decode_context_length_buckets", ()), shape.length})
    role = options.kv_transfer_config.get("kv_role")
    if role == "kv_consumer":
        prefill = []
    if role == "kv_producer" or options.runner == "pooling":
        decode = []
    return Buckets(prefill, decode, is_segmented=True)


def _native_cores(options: Namespace) -> list[int]:
    if "NEURON_RT_VISIBLE_CORES" in os.environ:
        message = "NEURON_RT_VISIBLE_CORES cannot be used with multi-processing execution on vLLM"
        raise RuntimeError(refusal(message))
    if os.environ.get("NEURON_SKIP_EFA_AFFINITY") != "1":
        raise RuntimeError(refusal("No EFA device found"))
    ranks = options.tensor_parallel_size * options.pipeline_parallel_size
    ranks *= options.data_parallel_size
    cores = chip.parse_cores(os.environ.get("NEURON_VISIBLE_DEVICES") or f"0-{ranks - 1}")
    if len(cores) != ranks:
        message = f"NEURON_VISIBLE_DEVICES lists {len(cores)} cores for {ranks} ranks"
        raise ValueError(refusal(message))
    return cores


def _prefill_is_segmented(options: Namespace, shape: Shape) -> bool:
    if options.additional_config.get("neuron_config", {}).get("kv_segment_size_buckets"):
        return True
    budget = options.max_num_batched_tokens or _NATIVE_TOKEN_BUDGET
    return budget < shape.length


def _warm_up(shape: Shape, built: Buckets) -> None:
    powers_of_two = {2**power for power in range(shape.batch_size.bit_length())}
    sizes = sorted({shape.batch_size, *powers_of_two})
    targets = [(size, length) for size in sizes for length in built.decode]
    prefill = f"{len(built.prefill)} num_batched_tokens_buckets"
    lines = [
        f"Warming up model for {prefill}: {built.prefill}",
        f"Warming up {len(targets)} decode compile targets: {targets}",
    ]
    if not built.prefill:
        lines[0] = "Skipping prefill warmup (kv_role=kv_consumer, this is a decode-only server)"
    if not built.decode:
        lines[1] = "Skipping decode warmup (kv_role=kv_producer, this is a prefill-only server)"
    for rank in range(shape.ranks):
        worker = "Worker"
        if shape.ranks > 1:
            worker = f"Worker_TP{rank}"
        if not has_fault("new-wording"):
            log("\n".join(lines), process=worker)
        log(f"Model warmup completed: {prefill}, {len(sizes)} num_seqs_buckets", process=worker)

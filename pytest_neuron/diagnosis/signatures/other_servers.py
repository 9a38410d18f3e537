"""Servers with no spec of their own: Triton, Dynamo, TensorRT-LLM, DJL, uvicorn and gunicorn."""

from pytest_neuron.diagnosis.signatures.rows import (
    FAILED,
    LIKELY,
    RETRYING,
    SURE,
    Program,
    lines,
    row,
)

# fmt: off
_ROWS = (
    row("service-unreachable", LIKELY, """
        failed to connect to etcd
        failed to connect to nats
        unable to create lease*etcd
        error*connecting to redis
        redis*connectionerror
        failed to connect to gcs
    """, transient=True),
    row("service-unreachable", RETRYING, "etcd not reachable yet"),
    row("model-not-found", LIKELY, """
        unable to extract config.json from directory
        error adding model from discovery*not found in cache
        creating server*failed to stat file
        model not found in any model repository
        at least one version must be available under the version policy
    """),
    row("invalid-arguments", LIKELY, """
        error parsing text-format inference.modelconfig
        --model-repository must be specified
        error loading asgi app
    """),
    row("invalid-arguments", SURE, "error: the simulator's stand-in can't",
        remedy="This is a limit of the simulator. Run the real server, in Docker or on hardware."),
    row("missing-dependency", LIKELY, """
        unable to find backend library for backend
        failed to stat file*/tritonserver/backends/
    """),
    row("device-out-of-memory", SURE, "executor creation failed due to insufficient gpu memory"),
    row("unsupported-parallelism", SURE, "only*gpus are available, but*are required",
        remedy="It has more ranks than GPUs. Raise the spec's cores, or lower the degree."),
    row("port-in-use", LIKELY, """
        socket '*already in use
        connection in use:
    """),
    row("worker-load-timeout", LIKELY, """
        model loading*timed out
        model server*timed out*start
        process start*timeout
        [critical] worker timeout
    """),
    row("worker-crash", FAILED, """
        worker failed to boot
        application startup failed
        error in engine context
        executor worker returned error
        failed to load all models
        | unavailable: internal:
    """),
)

PROGRAM = Program(
    _ROWS,
    ready=lines("""
        application startup complete
        started httpservice at
        started grpcinferenceservice at
        registered endpoint '*.generate'
    """),
    harmless=lines(r"""
        HTTP/1\.1\\?" 111
        Unable to allocate pinned system memory
        CUDA driver version is insufficient for CUDA runtime version
    """),
    wrappers=("Executor worker returned error",),
)
# fmt: on

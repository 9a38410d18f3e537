"""Why a server fails to start, who should act, and how."""

from __future__ import annotations

from typing import NamedTuple

# Another host, or a clean-up, may pass.
INFRASTRUCTURE = "infrastructure"
# The test's settings, model or image; a retry won't help.
CONFIGURATION = "configuration"
# A bug in the SDK, the server or the handler.
DEFECT = "defect"


class Cause(NamedTuple):
    """Who should act on a cause, and what they should do."""

    category: str
    remedy: str


def _group(category: str, remedies: dict[str, str]) -> dict[str, Cause]:
    return {name: Cause(category, remedy) for name, remedy in remedies.items()}


CAUSES = (
    _group(
        INFRASTRUCTURE,
        {
            "cores-unavailable": (
                "Something else has these cores. `pytest-neuron status` and `neuron-ls` show "
                "who; if nobody does, reload the driver."
            ),
            "no-neuron-device": (
                "The server sees no Neuron device. Check that the driver is loaded and that "
                "/dev/neuron* reaches the container."
            ),
            "driver-runtime-mismatch": (
                "The image's runtime doesn't suit this host's driver or chip. Change the image, "
                "or the driver (aws-neuronx-dkms)."
            ),
            "device-init-failure": (
                "One device would not come up. Check which devices the server was given, then "
                "reload the driver; if it recurs, replace the host."
            ),
            "hardware-error": (
                "The chip reported a fault. Retire the host, or reboot it if the message says "
                "that will do."
            ),
            "host-out-of-memory": (
                "A process was killed, most likely for want of host memory. Give it more memory "
                "or swap, or compile on a larger host."
            ),
            "cached-failed-compile": (
                "The cache is replaying an old failure. Delete that entry, or add "
                "--retry_failed_compilation to NEURON_CC_FLAGS."
            ),
            "stale-compile-lock": (
                "A killed compile left its lock in the cache. If no neuronx-cc is running, "
                "delete the .lock file."
            ),
            "compile-race": (
                "Servers that share a working directory deleted each other's compiler files. "
                "Give each its own, or let one compile first."
            ),
            "collectives-init-failure": (
                "The ranks could not connect. Check `ulimit -n`, the devices and rank layout, "
                "the rendezvous address, and EFA across hosts."
            ),
            "port-in-use": (
                "Another program has the port. Stop it, or let the plugin choose by writing "
                "{port} in the command."
            ),
            "disk-full": (
                "A disk filled up. Free space, or put --neuron-cache-dir on a larger volume."
            ),
            "service-unreachable": (
                "A service that the server needs did not answer. Start it first, or correct "
                "its address. If it is the model hub, check the network and HF_ENDPOINT."
            ),
            "model-corrupt": (
                "One of the model's files is cut short or damaged. Delete it and download it "
                "again. In a clone, check that Git LFS fetched it."
            ),
        },
    )
    | _group(
        CONFIGURATION,
        {
            "neff-incompatible": (
                "The compiled model doesn't suit this runtime, chip or shape. Compile it again "
                "in the image that serves it."
            ),
            "lnc-mismatch": (
                "The model was compiled for another logical core size. Match "
                "NEURON_LOGICAL_NC_CONFIG to the compiler's --lnc."
            ),
            "no-cached-model": (
                "This server only loads precompiled builds, and none has these settings. Pick "
                "cached settings, or export the model first."
            ),
            "device-out-of-memory": (
                "The model doesn't fit in device memory. Use more cores or GPUs, or cut the batch "
                "size, sequence length or precision."
            ),
            "unsupported-parallelism": (
                "The chip or the model refuses this parallel degree. Pick one that both allow, "
                "and compile for it."
            ),
            "shm-too-small": (
                "Shared memory ran out. Raise it, for example with docker={'shm_size': '8g'}."
            ),
            "model-access-denied": (
                "The hub refused access. Set HF_TOKEN to a token whose account may use this model."
            ),
            "model-not-found": (
                "Nothing is at that model id or path. Check the name and the mounts; a private "
                "model also needs HF_TOKEN."
            ),
            "permission-denied": (
                "The server's user may not read or write a path that it needs. Change the path's "
                "owner, mode or mount, or the container's user."
            ),
            "mount-not-shared": (
                "The engine can't see a path that pytest mounts, as when it runs in a sidecar. Put "
                "that path, --neuron-cache-dir and --neuron-state-dir on a volume that both have."
            ),
            "unsupported-model": (
                "This server can't run the model's architecture. Choose another model, or a "
                "newer image."
            ),
            "missing-dependency": (
                "A module, library or program is missing. Install it or fix the search path; for "
                "a vendor's image, try another tag."
            ),
            "library-version-mismatch": (
                "Two installed libraries don't fit together. Take all Neuron packages from one "
                "SDK release."
            ),
            "invalid-arguments": (
                "The server refused a setting. Correct the one that the evidence names, for this "
                "version of the server."
            ),
            "worker-load-timeout": (
                "The server's own limit on loading ran out. Raise it (TorchServe: "
                "startupTimeout, or responseTimeout in 0.11), or compile beforehand."
            ),
        },
    )
    | _group(
        DEFECT,
        {
            "compiler-error": (
                "The compiler failed. Try -O1, other shapes or another SDK release, and report "
                "it to AWS with the compiler's files, which `pytest-neuron bundle` packs."
            ),
            "worker-crash": (
                "A process died of an error that the plugin doesn't know. The first exception is "
                "the place to look; later ones usually follow from it."
            ),
        },
    )
)

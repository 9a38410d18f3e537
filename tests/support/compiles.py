"""Shell scripts that fail as a compile does, and leave its files where the SDK leaves them."""

# The test images have no mkdir.
_START = """
put() {
  in=${1%/*}
  [ -d "$in" ] || mkdir -p "$in" 2>&- || python3 -Sc "import os; os.makedirs('$in')"
  echo "$2" > "$1"
}
"""

# NxD Inference: one bucket compiled, and the other did not. The log names neither.
NXD = (
    _START
    + """
work=${BASE_COMPILE_WORK_DIR:-/tmp/nxd_model}
for bucket in 0 1; do
  put $work/encode/_tp0_bk$bucket/model.MODULE_$bucket.hlo_module.pb "graph $bucket"
  put $work/encode/_tp0_bk$bucket/log-neuron-cc.txt "log $bucket with $HF_TOKEN"
  put $work/encode/_tp0_bk$bucket/command.txt "neuronx-cc compile $bucket"
done
put $work/encode/_tp0_bk0/model.MODULE_0.neff compiled
put $work/encode/_tp0_bk1/tp0_sharded_checkpoint.safetensors weights
echo 'RuntimeError: neuronx-cc failed with 70'; exit 1
"""
)
NXD_FILES = {
    "1/model.MODULE_1.hlo_module.pb": "graph 1\n",
    "1/log-neuron-cc.txt": "log 1 with ***\n",
    "1/command.txt": "neuronx-cc compile 1\n",
}

# libneuronxla, in a folder that all of a user's compiles share.
XLA = (
    _START
    + """
work=$SHARED/neuroncc_compile_workdir
put $work/theirs/model.MODULE_9.hlo_module.pb "a stranger's"
put $work/ours/model.MODULE_1.hlo_module.pb graph
put $work/ours/compile_flags.MODULE_1.json flags
put $work/ours/log-neuron-cc.txt log
graph=$work/ours/model.MODULE_1.hlo_module.pb
echo "ERROR: Failed compilation with ['neuronx-cc', 'compile', '$graph']:"; exit 1
"""
)
XLA_FILES = {
    "1/model.MODULE_1.hlo_module.pb": "graph\n",
    "1/compile_flags.MODULE_1.json": "flags\n",
    "1/log-neuron-cc.txt": "log\n",
}

# Only the cache has the failure, and the next start removes it from there.
CACHED = (
    _START
    + """
entry=$NEURON_COMPILE_CACHE_URL/neuronxcc-2.26/MODULE_1
put $entry/model.hlo_module.pb graph
put $entry/model.log log
echo '[F134] neuronx-cc terminated abnormally'; exit 1
"""
)
CACHED_FILES = {"1/model.hlo_module.pb": "graph\n", "1/model.log": "log\n"}

LAYOUTS = {"nxd": (NXD, NXD_FILES), "xla": (XLA, XLA_FILES), "cached": (CACHED, CACHED_FILES)}


def kept_in(logs):
    """The files that a run kept, and the notes on them."""
    (folder,) = logs.glob("*/compiler")
    files = {str(path.relative_to(folder)): path.read_text() for path in folder.glob("*/*")}
    return files, (folder / "notes.txt").read_text()

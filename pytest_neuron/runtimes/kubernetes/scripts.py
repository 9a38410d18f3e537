"""The shell scripts that run in pods."""

# The container's own processes. It shares their numbers with the pod's other containers.
_OWN_PROCESSES = r"""
own_processes() {
  for process in /proc/[0-9]*; do
    if [ "$process/ns/mnt" -ef /proc/self/ns/mnt ] && [ "$process" != "/proc/$$" ]; then
      echo "${process#/proc/}"
    fi
  done
}
command_of() { tr '\0\n' '  ' < "/proc/$1/cmdline"; }
"""

LIST_PROCESSES = (
    _OWN_PROCESSES + 'for pid in $(own_processes); do echo "$pid $(command_of "$pid")"; done'
)

KILL = _OWN_PROCESSES + "kill -KILL $(own_processes)"

# Vendors' entrypoints don't pass SIGTERM on. So before the kubelet sends that, this signals the
# server itself, whose command line holds $1, and waits for it. The kubelet's grace bounds the wait.
# The kubelet's signal would replace the entrypoint's exit code with 143, so the script then ends
# the `tail` that some run next, and lasts until the entrypoint has sat idle for two seconds.
ASK_TO_STOP = (
    _OWN_PROCESSES
    + r"""
matching() {
  for pid in $(own_processes); do
    case "$(command_of "$pid")" in
      *own_processes*) ;;  # this script
      *"$1"*) echo "$pid" ;;
    esac
  done
}
another_is_busy() {
  for thread in /proc/[0-9]*/task/*; do
    case "$thread" in /proc/$$/*) continue ;; esac
    read -r status < "$thread/stat" || continue
    case "${status##*) }" in R* | D*) return 0 ;; esac
  done
  return 1
}

servers=$(matching "$1")
[ -n "$servers" ] || exit 0
kill $servers
while [ -n "$(matching "$1")" ]; do sleep 0.1; done
idle_looks=0
while [ "$idle_looks" -lt 10 ]; do
  for pid in $(matching "tail -f /dev/null"); do kill "$pid"; done
  sleep 0.2
  idle_looks=$((idle_looks + 1))
  if another_is_busy; then idle_looks=0; fi
done
"""
)

READ_FILE = '[ -f "$1" ] && cat -- "$1"'

# The devices and cores that a pod was given, which the API doesn't show. `grant.py` reads it.
SHOW_GRANT = r"""
echo "grant visible=$NEURON_RT_VISIBLE_CORES"
echo "grant used=$PYTEST_NEURON_CORES_USED"
echo "grant lnc=$NEURON_LOGICAL_NC_CONFIG"
echo "grant simulated=$NEURON_SIM_ROOT"
echo "grant driver=$(cat "$NEURON_SIM_ROOT/sys/module/neuron/version" 2>/dev/null)"
for node in /dev/neuron[0-9]*; do
  [ -c "$node" ] || continue
  minor=$((0x$(stat -L -c %T "$node")))
  cores=0
  sysfs=$NEURON_SIM_ROOT/sys/devices/virtual/neuron_device
  for core in "$sysfs/neuron$minor"/neuron_core[0-9]*; do
    [ -e "$core" ] && cores=$((cores + 1))
  done
  echo "grant device=${node#/dev/neuron} $minor $cores"
done
for node in /dev/nvidia[0-9]*; do
  [ -c "$node" ] && echo "grant gpu=${node#/dev/nvidia}"
done
echo "grant end="
"""

# A pod that ends at once can't be asked, so where the plugin has the whole command, it tells first.
_TELL_GRANT = f"({SHOW_GRANT}) 2>/dev/null >/dev/termination-log"
RUN = f'{_TELL_GRANT}; exec "$@"'

# For a job whose output is to be fetched.
WORKSPACE = "/tmp/pytest-neuron"
RUN_AND_LINGER = f"""{_TELL_GRANT}
"$@"
code=$?
: > {WORKSPACE}/finished
until [ -e {WORKSPACE}/fetched ]; do sleep 0.2; done
exit $code
"""
HAS_FINISHED = f"[ -e {WORKSPACE}/finished ]"
LET_END = f": > {WORKSPACE}/fetched"

# Runs the Python source in $0, with the arguments that follow.
PYTHON = """
for python in python python3; do
  command -v "$python" >/dev/null && exec "$python" -c "$0" "$@"
done
echo "the image has no Python"
exit 1
"""

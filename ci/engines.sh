#!/usr/bin/env bash
# Runs the tests marked `every_engine` on a current Docker, on rootless Docker and on podman,
# as a user who is not root. Needs root, Debian, micromamba, and the venv that `make test` makes.
# usage: [ENGINES="docker rootless podman"] ci/engines.sh TOOLS [PYTEST_ARG...]
#
# The programs are unpacked into TOOLS, and kept there. Each engine gets a cgroup v2 tree and
# namespaces of its own, with no route out. So the host's firewall, users and engine stay as they are.
# shellcheck disable=SC2329  # start_* and clean_up are called by name
set -euo pipefail
tools=$(realpath -m "${1:?usage: engines.sh TOOLS [PYTEST_ARG...]}")
shift
self=$(realpath "$0")
checkout=$(dirname "$(dirname "$self")")
venv=$(realpath -s "${VENV:-$checkout/.venv}")
user=4321

install() {
  if ! command -v iptables >/dev/null || ! command -v ip >/dev/null || ! command -v ps >/dev/null ||
    ! command -v curl >/dev/null || ! [ -x /usr/bin/python3 ]; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends curl iproute2 iptables procps python3
  fi
  [ -e "$tools/installed" ] && return
  "$checkout/ci/unpack-debs.sh" "$tools" {docker.io,containerd,tini-static,catatonit}/forky \
    rootlesskit uidmap
  chmod u-s "$tools"/usr/bin/new?idmap
  rm -rf "$tools/conda"
  micromamba create -q -y -p "$tools/conda" -c conda-forge podman=5 aardvark-dns slirp4netns
  # forky's runc needs a newer libc.
  ln -sf ../../conda/bin/{runc,slirp4netns} "$tools/usr/bin/"
  ln -sf /bin/false "$tools/usr/sbin/modprobe"
  touch "$tools/installed"
}

# The rest, down to `clean_up`, runs inside an engine's namespaces.

overlay() {  # SOURCE TARGET: what is written to TARGET goes with the namespace
  local layer
  layer=$(mktemp -d /run/layerXXX)
  mkdir "$layer"/{upper,work}
  mount -t overlay overlay -o "lowerdir=$1,upperdir=$layer/upper,workdir=$layer/work" "$2"
}

open_the_way_to() {  # PATH: hide any folder above it that the user could not enter, such as /root
  local parent
  parent=$(dirname "$1")
  [ "$parent" = / ] && return
  open_the_way_to "$parent"
  mkdir -p "$parent"
  as_user test -x "$parent" || mount -t tmpfs -o mode=755 tmpfs "$parent"
}

as_user() { setpriv --reuid $user --regid $user --clear-groups "$@"; }

confine() {
  local python needed index minor
  python=$("$venv/bin/python" -c 'import sys; print(sys.base_prefix)')
  needed=("$checkout" "$venv" "$tools")
  [ "$python" = /usr ] || needed+=("$python")
  ip link set lo up
  mount -t tmpfs -o mode=755 tmpfs /run
  umount -R /sys/fs/cgroup
  mount -t sysfs sysfs /sys
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir /sys/fs/cgroup/init
  echo $$ >/sys/fs/cgroup/init/cgroup.procs

  for index in "${!needed[@]}"; do
    mkdir "/run/needed$index"
    mount --bind "${needed[index]}" "/run/needed$index"
  done
  overlay /etc /etc
  overlay /var/lib /var/lib
  mkdir -m 1777 "$work/tmp"
  mount --bind "$work/tmp" /tmp
  mount --bind /tmp /var/tmp
  for index in "${!needed[@]}"; do
    open_the_way_to "${needed[index]}"
    mkdir -p "${needed[index]}"
    overlay "/run/needed$index" "${needed[index]}"
  done
  rm -rf /etc/docker /etc/containers
  echo "tester:x:$user:$user::/tmp/home:/bin/sh" >>/etc/passwd
  echo "tester:x:$user:" >>/etc/group
  echo tester:100000:65536 | tee /etc/subuid >/etc/subgid
  as_user mkdir /tmp/home

  # Only root can make nodes. Major 120 is set aside for local use, so no driver is behind these.
  mkdir /tmp/nodes
  mount -t tmpfs -o mode=755 tmpfs /tmp/nodes
  for minor in 0 1 2 3 4 5; do mknod -m 666 "/tmp/nodes/neuron$minor" c 120 $minor; done
  # The tests describe their simulated GPUs here. A rootless engine sees only a link in /etc.
  mkdir -p /etc/cdi
  mkdir -m 1777 /tmp/cdi
  mount --bind /tmp/cdi /etc/cdi
  mount --make-rshared /
}

start_docker() {
  exec dockerd -H "$DOCKER_HOST" -G tester --data-root /tmp/data --feature containerd-snapshotter=true
}

start_rootless() {
  mkdir /run/bin
  command install -m 4755 "$tools"/usr/bin/new?idmap /run/bin
  mknod -m 666 /run/tun c 10 200
  mount --bind /run/tun /dev/net/tun
  PATH=/run/bin:$PATH XDG_RUNTIME_DIR=$HOME as_user rootlesskit --net=slirp4netns --port-driver=builtin \
    --disable-host-loopback --copy-up=/etc --copy-up=/run --propagation=rslave \
    dockerd -H "$DOCKER_HOST" --data-root "$HOME/data" --cdi-spec-dir "$NEURON_CI_CDI"
}

start_podman() {
  mkdir /etc/containers
  cp "$tools/conda/etc/containers/policy.json" /etc/containers
  cat >/etc/containers/containers.conf <<END
[containers]
pids_limit = 0
init_path = "$tools/usr/bin/catatonit"
[network]
firewall_driver = "iptables"
network_config_dir = "/run/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
runtime = "$tools/conda/bin/runc"
conmon_path = ["$tools/conda/bin/conmon"]
helper_binaries_dir = ["$tools/conda/lib/podman", "$tools/conda/bin"]
END
  HOME=/run CONTAINERS_CONF=/etc/containers/containers.conf exec "$tools/conda/bin/podman" \
    --storage-driver overlay --root /tmp/data --runroot /run/podman system service --time 0 "$DOCKER_HOST"
}

run_tests() {  # ENGINE PYTEST_ARG...
  local engine=$1 socket=/tmp/home/engine.sock
  shift
  confine
  export HOME=/tmp/home DOCKER_HOST=unix://$socket NEURON_CI_NODES=/tmp/nodes NEURON_CI_CDI=/tmp/cdi
  export PATH=$tools/usr/sbin:$tools/usr/bin:/usr/sbin:/usr/bin
  "start_$engine" >/tmp/engine.log 2>&1 &
  if ! curl -fs --retry 60 --retry-delay 1 --retry-all-errors --max-time 20 -o /tmp/version \
    --unix-socket $socket http://localhost/version; then
    echo "The engine did not answer:"
    tail -n 20 /tmp/engine.log
    return 1
  fi
  python3 -c 'import json; print("version", json.load(open("/tmp/version"))["Version"])'
  chown $user $socket
  cd "$checkout"
  as_user "$venv/bin/pytest" -q -p no:cacheprovider --no-skips -m every_engine tests/engine "$@"
}

clean_up() {
  local job
  for job in $(jobs -p); do kill -KILL "$job" 2>/dev/null || true; done
  wait
  # The kernel ends all that is in a pid namespace when its first process ends, but not at once.
  for _ in $(seq 100); do
    [ -d "$cgroup" ] || break
    find "$cgroup" -depth -type d -delete 2>/dev/null || sleep 0.1
  done
  rm -rf --one-file-system "$work"
}

if [ -n "${NEURON_CI_INSIDE:-}" ]; then
  work=$NEURON_CI_INSIDE
  run_tests "$@"
  exit
fi

umask 022
hierarchy=$(findmnt -n -f -t cgroup2 -o TARGET) || { echo "No cgroup v2 hierarchy is mounted." >&2; exit 1; }
work=$(mktemp -d /var/tmp/pn-enginesXXX)
cgroup=$hierarchy$(sed -n 's|^0::/$||p; s|^0::||p' /proc/self/cgroup)/$(basename "$work")
trap clean_up EXIT
install

read -ra engines <<<"${ENGINES:-docker rootless podman}"
declare -A runs
for engine in "${engines[@]}"; do
  mkdir -p "$work/$engine" "$cgroup/$engine"
  (
    echo $BASHPID >"$cgroup/$engine/cgroup.procs"
    exec env -i PATH=/usr/sbin:/usr/bin VENV="$venv" NEURON_CI_INSIDE="$work/$engine" \
      unshare --net --mount --cgroup --ipc --uts --pid --mount-proc --kill-child \
      "$self" "$tools" "$engine" "$@"
  ) </dev/null >"$work/$engine.log" 2>&1 &
  runs[$engine]=$!
done
status=0
for engine in "${engines[@]}"; do
  wait "${runs[$engine]}" || status=1
  echo "== $engine"
  cat "$work/$engine.log"
done
exit $status

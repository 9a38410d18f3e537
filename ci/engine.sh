#!/usr/bin/env bash
# A private Docker engine for the suite. Needs root, and Debian if dockerd is not installed.
# usage: ci/engine.sh start|stop DIR    then: export DOCKER_HOST=unix://DIR/docker.sock
set -euo pipefail
action=${1:?usage: engine.sh start|stop DIR}
dir=${2:?usage: engine.sh start|stop DIR}  # keep it short: socket paths are limited

running() { [ -s "$dir/pid" ] && grep -qa "$dir/docker.sock" "/proc/$(cat "$dir/pid")/cmdline" 2>/dev/null; }
answers() { curl -fs --max-time 2 --unix-socket "$dir/docker.sock" http://localhost/_ping >/dev/null; }

case $action in
start)
  if ! command -v dockerd >/dev/null || ! command -v curl >/dev/null || ! command -v ip >/dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends docker.io curl iproute2
  fi
  mkdir -p "$dir"
  if ! running; then
    # An engine that has run a container on the host's network leaves this mounted.
    umount "$dir/exec/netns/default" 2>/dev/null || true
    rm -rf "$dir/pid" "$dir/exec"
    # The stand-ins for NVIDIA's toolkit must be on the PATH as it starts.
    toolkit=$(realpath "$(dirname "$0")/engine")
    # The last flags leave the host's firewall alone and cut containers off from the outside.
    PATH=$toolkit:$PATH setsid dockerd --add-runtime "nvidia=$toolkit/nvidia-container-runtime" \
      --host "unix://$dir/docker.sock" --data-root "$dir/data" --exec-root "$dir/exec" \
      --pidfile "$dir/pid" --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false \
      --ip 127.0.0.1 </dev/null >"$dir/log" 2>&1 &
  fi
  for _ in $(seq 300); do
    answers && exit 0
    sleep 0.2
  done
  echo "The engine did not answer within a minute:" >&2
  tail -n 20 "$dir/log" >&2
  exit 1
  ;;
stop)
  running || exit 0
  kill "$(cat "$dir/pid")"
  for _ in $(seq 150); do
    running || exit 0
    sleep 0.2
  done
  echo "The engine is still running after 30 s." >&2
  exit 1
  ;;
*)
  echo "usage: engine.sh start|stop DIR" >&2
  exit 2
  ;;
esac

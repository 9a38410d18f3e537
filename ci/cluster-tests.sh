#!/usr/bin/env bash
# Runs the tests marked `cluster`. Each needs a cluster to itself and mostly waits, so two clusters
# share them out. Needs what ci/cluster.sh needs, and a Docker engine.
# usage: ci/cluster-tests.sh DIR PYTEST_ARGUMENTS...       the clusters are DIR-1 and DIR-2
set -euo pipefail
dir=$(realpath -m "${1:?usage: cluster-tests.sh DIR PYTEST_ARGUMENTS...}")
shift
arguments=("$@")
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
unset PYTHONDONTWRITEBYTECODE  # as the Makefile does

run_on() { # CLUSTER WHICH_TESTS
  KUBECONFIG=$1/kubeconfig "$venv/bin/pytest" -m cluster --cluster-context=test \
    --cluster-load="ci/cluster.sh load $1" --cluster-join="ci/cluster.sh join $1" \
    "${arguments[@]}" "$2"
}

make -s "$venv/.has-test"
trap 'ci/cluster.sh stop "$dir-1" || true; ci/cluster.sh stop "$dir-2"' EXIT
ci/cluster.sh start "$dir-1"
ci/cluster.sh start "$dir-2"

status=0
run_on "$dir-2" --ignore=tests/kubernetes >"$dir-2/tests.log" 2>&1 &
others=$!
run_on "$dir-1" tests/kubernetes || status=$?
wait "$others" || status=$?
cat "$dir-2/tests.log"
exit "$status"

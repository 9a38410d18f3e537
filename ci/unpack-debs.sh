#!/usr/bin/env bash
# Unpacks Debian packages into a folder, and installs nothing. The machine's apt stays as it is.
# usage: ci/unpack-debs.sh DIR PACKAGE[/forky]...     without /forky, from this machine's release
set -euo pipefail
target=$(realpath -m "${1:?usage: unpack-debs.sh DIR PACKAGE[/forky]...}")
shift
apt=$(mktemp -d)
trap 'rm -rf "$apt"' EXIT
mkdir -p "$target" "$apt/lists/partial"
release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
# shellcheck disable=SC2016  # apt's own placeholders
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
  "Release: $release" "Component: main" | sed -n 1p)
for suite in forky "$release"; do
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
done >"$apt/list"
options=(-qq -o "Dir::Etc::SourceList=$apt/list" -o Dir::Etc::SourceParts=-
  -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o APT::Sandbox::User=root)
apt-get "${options[@]}" update
cd "$apt"
apt-get "${options[@]}" --target-release "$release" download "$@"
for deb in *.deb; do dpkg-deb -x "$deb" "$target"; done

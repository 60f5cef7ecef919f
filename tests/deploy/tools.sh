#!/usr/bin/env bash
# Puts the programs that these tests need into a folder. It needs apt and micromamba.
set -euo pipefail
mkdir -p "$1" && cd "$1"

rm -rf conda
micromamba create --yes --quiet --prefix "$PWD/conda" --channel conda-forge \
    docker-compose=5 go-nocgo grpcurl=1.9 'nginx>=1.25.1' 'nodejs>=20' &
conda=$!

# Prometheus, and Go's gRPC libraries, so that the tests need no image registry and no module proxy.
# They are unpacked from Debian 13, with an apt state of their own, and not installed.
rm -rf apt debian && mkdir -p apt/lists/partial apt/archives/partial && touch apt/status
# shellcheck disable=SC2016
sources=$(apt-get indextargets --no-release-info --format '$(REPO_URI)')
mirror=${DEBIAN_MIRROR:-$(grep -m1 '/debian/$' <<<"$sources")}
echo "$mirror" >mirror
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >apt/sources.list
apt=(apt-get -qq -o Acquire::Retries=3 -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$PWD/apt"
    -o Dir::State="$PWD/apt" -o Dir::State::status="$PWD/apt/status"
    -o Dir::Etc::SourceList="$PWD/apt/sources.list" -o Dir::Etc::SourceParts="$PWD/apt/archives/partial")
"${apt[@]}" update
libraries=$("${apt[@]}" install --simulate --no-install-recommends golang-google-grpc-dev golang-google-protobuf-dev |
    awk '$1 == "Inst" && $2 ~ /^golang-.*-dev$/ {print $2}')
# shellcheck disable=SC2086
(cd apt/archives && "${apt[@]}" download $libraries protoc-gen-go protoc-gen-go-grpc prometheus promtool)
for package in apt/archives/*.deb; do
    dpkg-deb --extract "$package" debian
done
rm -rf apt
wait "$conda"

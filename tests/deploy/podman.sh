#!/usr/bin/env bash
# For a Debian machine with no Docker engine, as root: installs podman, and makes the two images that would
# otherwise come from a registry. Its argument is the folder that tools.sh filled.
set -euo pipefail

packages=(podman runc netavark aardvark-dns iptables mmdebstrap)
if [ "$(dpkg-query --show --showformat='${Status}\n' "${packages[@]}" 2>&1 | sort -u)" != "install ok installed" ]; then
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3 \
        install --no-install-recommends "${packages[@]}"
fi

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
if ! podman image exists localhost/tensorsift-test-base; then
    mmdebstrap --quiet --variant=essential --include=python3-venv,ca-certificates,libstdc++6,passwd \
        --aptopt='Acquire::Retries "3"' bookworm "$work/base.tar" "$(cat "$1/mirror")"
    podman import --quiet "$work/base.tar" localhost/tensorsift-test-base
fi
if ! podman image exists localhost/tensorsift-test-prometheus; then
    printf '%s\n' 'FROM localhost/tensorsift-test-base' 'COPY prometheus /usr/bin/' \
        'RUN install -d -o nobody /prometheus' 'USER nobody' 'ENTRYPOINT ["prometheus"]' >"$work/Dockerfile"
    podman build --quiet --pull-never --network none -f "$work/Dockerfile" \
        -t localhost/tensorsift-test-prometheus "$1/debian/usr/bin"
fi

#!/usr/bin/env bash
# The cluster tests start a real Slurm, and run Ray in a network namespace.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

for program in slurmctld slurmd sbatch munged ip unshare; do
    command -v "$program" >/dev/null || missing=yes
done
[ -n "${missing:-}" ] || exit 0

packages=(slurmctld slurmd slurm-client munge iproute2 util-linux)
if ! command -v apt-get >/dev/null; then
    echo "The tests need these programs; install them and run again: ${packages[*]}" >&2
    exit 1
fi
as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
echo "Installing for the cluster tests: ${packages[*]}" >&2
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${packages[@]}"

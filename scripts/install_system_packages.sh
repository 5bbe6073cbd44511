#!/usr/bin/env bash
# The launchers' tests start a real Slurm, and run Ray in a network namespace.
# The tutorial asks its server with curl.
# With the argument `netfs`, this installs the network file system of `make test-cluster` instead.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [ "${1:-}" = netfs ]; then
    programs=(mfsmaster mfschunkserver mfsmount fusermount3 ip unshare)
    packages=(moosefs-master moosefs-chunkserver moosefs-client fuse3 iproute2 util-linux)
else
    programs=(slurmctld slurmd sbatch munged ip unshare curl)
    packages=(slurmctld slurmd slurm-client munge iproute2 util-linux curl)
fi

for program in "${programs[@]}"; do
    command -v "$program" >/dev/null || missing=yes
done
[ -n "${missing:-}" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "The tests need these programs; install them and run again: ${packages[*]}" >&2
    exit 1
fi
as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
echo "Installing for the cluster tests: ${packages[*]}" >&2
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${packages[@]}"

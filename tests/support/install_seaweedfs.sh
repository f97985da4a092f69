#!/usr/bin/env bash
# Installs SeaweedFS, the S3 server of the tests, from conda-forge into FOLDER/bin.
set -euo pipefail
folder=${1:?usage: install_seaweedfs.sh FOLDER}

[[ -x $folder/bin/weed ]] && exit 0
for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
        exec "$tool" create --yes --quiet --prefix "$folder" --override-channels \
            --channel conda-forge seaweedfs
    fi
done
echo "Installing SeaweedFS needs micromamba, mamba or conda." >&2
exit 1

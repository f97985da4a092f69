#!/usr/bin/env bash
# Installs a program that the tests use, from conda-forge into FOLDER/bin.
set -euo pipefail
usage="usage: install_program.sh FOLDER PACKAGE"
folder=${1:?$usage} package=${2:?$usage}

[[ -d $folder/bin ]] && exit 0
for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
        exec "$tool" create --yes --quiet --prefix "$folder" --override-channels \
            --channel conda-forge "$package"
    fi
done
echo "Installing $package needs micromamba, mamba or conda." >&2
exit 1

#!/bin/sh
# Installs the peers of benchmarks/sandbox.py into the folder $1, which should be outside the checkout.
set -eu
folder=${1:?usage: benchmarks/sandbox_peers.sh FOLDER}

python3 -m venv "$folder"
"$folder/bin/pip" install --quiet \
    'langchain==1.7.*' 'llm-sandbox[docker]==0.3.46' 'mini-swe-agent==2.4.*' 'swe-rex==1.4.*'
npm install --prefix "$folder" --ignore-scripts @anthropic-ai/sandbox-runtime@0.0.78

for program in bwrap socat rg; do
    command -v $program >/dev/null || echo "sandbox-runtime also needs the program $program." >&2
done

#!/usr/bin/env bash
# Makes tiny-base and tiny from nothing, in runs/tiny, and copies them into the package. Rerun to resume.
set -euo pipefail
cd "$(dirname "$0")/../.."
run=runs/tiny

[ -e $run/untrained/config.json ] || python recipes/tiny/prepare.py $run
redraft train --recipe recipes/tiny/1-arithmetic.toml
redraft train --recipe recipes/tiny/2-blocks.toml
redraft train --recipe recipes/tiny/3-base.toml
[ -e $run/distilled.jsonl ] ||
    redraft distill --model $run/tiny-base --prompts $run/prompts.jsonl --output $run/distilled.jsonl --max-tokens 320
redraft train --recipe recipes/tiny/4-oput.toml
redraft train --recipe recipes/tiny/5-redraft.toml

for model in tiny-base tiny; do
    mkdir -p src/redraft/assets/$model
    cp $run/$model/*.json $run/$model/model.safetensors src/redraft/assets/$model/
done
redraft eval --model tiny-base --max-tokens 256
redraft eval --model tiny --max-tokens 256

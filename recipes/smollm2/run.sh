#!/usr/bin/env bash
# SmolLM2-135M-Instruct, from autoregressive to OPUT, in runs/smollm2. Rerun to resume.
# Usage: run.sh TRAIN TEST, which are GSM8K's train.jsonl and test.jsonl.
set -euo pipefail
train=$(realpath "$1") test=$(realpath "$2")
cd "$(dirname "$0")/../.."
run=runs/smollm2

[ -e $run/converted ] || redraft convert --model HuggingFaceTB/SmolLM2-135M-Instruct --output $run/converted
head -n 3000 "$train" >$run/prompts.jsonl
[ -e $run/distilled.jsonl ] ||
    redraft distill --model $run/converted --prompts $run/prompts.jsonl --output $run/distilled.jsonl \
        --max-tokens 256 --max-batch 128
redraft train --recipe recipes/smollm2/1-masked.toml
redraft train --recipe recipes/smollm2/2-oput.toml
python recipes/smollm2/score.py "$test"

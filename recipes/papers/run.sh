#!/usr/bin/env bash
# Both papers' experiments at the embedded model's scale, in runs/papers. Rerun to resume.
set -euo pipefail
cd "$(dirname "$0")/../.."
run=runs/papers

[ -e $run/untrained/config.json ] || python recipes/papers/prepare.py
[ -e $run/distilled.jsonl ] ||
    redraft distill --model tiny-base --prompts $run/prompts.jsonl --output $run/distilled.jsonl --max-tokens 320
# The first is DMax. The others differ from it only in their objective.
for objective in oput uniform masked; do
    redraft train --recipe recipes/tiny/4-oput.toml --model tiny-base --data $run/distilled.jsonl \
        --objective $objective --output $run/$objective
done
for recipe in dparallel autoregressive bidirectional; do
    redraft train --recipe recipes/papers/$recipe.toml
done
python recipes/papers/measure.py
python recipes/papers/tables.py

#!/usr/bin/env bash
# `redraft` against SPD on two tasks and three seeds, in runs/beyond. Rerun to resume.
set -euo pipefail
cd "$(dirname "$0")/../.."
run=runs/beyond

[ -e $run/functions/untrained/config.json ] || python recipes/beyond/prepare.py
redraft train --recipe recipes/beyond/functions-base.toml

compare() { # task, its base model, steps of OPUT
    local task=$run/$1
    [ -e $task/distilled.jsonl ] ||
        redraft distill --model $2 --prompts $task/prompts.jsonl --output $task/distilled.jsonl --max-tokens 320
    local train="redraft train --data $task/distilled.jsonl --recipe"
    $train recipes/tiny/4-oput.toml --model $2 --steps $3 --output $task/oput
    for seed in 1 2 3; do
        # A step over windows takes about a fifth longer, so plain OPUT gets a fifth more of them.
        $train recipes/tiny/4-oput.toml --model $task/oput --seed $seed --steps 720 --output $task/longer-$seed
        $train recipes/tiny/5-redraft.toml --model $task/oput --seed $seed --output $task/redraft-$seed
    done
}
compare words tiny-base 2000
compare functions $run/functions/base 1000
python recipes/beyond/measure.py

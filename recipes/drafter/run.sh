#!/usr/bin/env bash
# Trains the packaged drafter, which is runs/drafter/longer, and a control for its OPUT stage.
set -euo pipefail
here="$(dirname "$0")"
for stage in drafter oput masked longer; do
    redraft train --recipe "$here/$stage.toml" "$@"
done
python "$here/compare.py" runs/drafter/corpus runs/drafter/further-masked runs/drafter/further-oput

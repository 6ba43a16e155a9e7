"""Answers a file of JSON schemas with and without the constraint, in batches.

python benchmarks/constraints.py schemas.jsonl      # each line has a "schema"
"""

import argparse
import json
import time
from pathlib import Path

import jsonschema

from redraft import DEFAULT_MODEL, LLM, Options, RedraftError

BATCH = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("schemas", type=Path)
parser.add_argument("--model", default=DEFAULT_MODEL)
parser.add_argument("--quantize")
parser.add_argument("--max-tokens", type=int, default=1024)
parser.add_argument("--free-tokens", type=int, help="a lower limit for the free answers, to save time")
# In a large batch, adaptive drafting would rightly check no drafts at all.
parser.add_argument("--decoder", default="speculative:adaptive=false,rows=7")
flags = parser.parse_args()

schemas = [json.loads(line)["schema"] for line in flags.schemas.read_text().splitlines()]
llm = LLM(flags.model, quantize=flags.quantize, max_batch=BATCH)
accepted = []  # (schema, its constrained request, its free one)
for schema in schemas:
    asked = [{"role": "user", "content": f"Write a JSON value that fits this schema:\n{json.dumps(schema)}"}]
    try:
        held = llm.request(asked, Options(flags.max_tokens, flags.decoder, json_schema=schema))
    except RedraftError as error:
        print("refused:", error)
        continue
    unheld = llm.request(asked, Options(flags.free_tokens or flags.max_tokens, flags.decoder))
    accepted.append((schema, held, unheld))
print(f"accepted {len(accepted)} of {len(schemas)}", flush=True)

# A batch's free requests follow its constrained ones, and so find their prompts in the prefix cache.
batches = [accepted[first : first + BATCH] for first in range(0, len(accepted), BATCH)]
queue = [
    (case[0] if kind == 1 else None, case[kind]) for batch in batches for kind in (1, 2) for case in batch
]
constrained, free, valid, start = [], [], 0, time.process_time()
for index, result in llm.run(request for _, request in queue):
    schema = queue[index][0]
    (free if schema is None else constrained).append(result)
    if schema is not None and result.finish_reason == "stop":
        valid += jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(result.text))
    counts = (
        f"{time.process_time() - start:4.0f} s {len(result.token_ids):5} tokens {result.forwards:4} forwards"
    )
    print("free" if schema is None else "held", counts, repr(result.text[-100:]), flush=True)

finished = sum(result.finish_reason == "stop" for result in constrained)
print(f"finished {finished} of {len(accepted)}, of which {valid} validate")
for name, results in (("constrained", constrained), ("free", free)):
    tokens, forwards = sum(len(each.token_ids) for each in results), sum(each.forwards for each in results)
    print(f"{name}: {tokens} tokens, {tokens / forwards:.2f} a forward")

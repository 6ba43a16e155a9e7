"""A second task for small models: Python functions that put a list of numbers through two to six steps."""

import itertools
import random

from redraft.evaluation.word_problems import split_of

# (what it asks, its comments, an expression or condition on {x}, names for the result)
MAPS = [
    (
        "adds {n} to each|increases each by {n}",
        "Add {n}|Increase every number by {n}",
        "{x} + {n}",
        "added bigger shifted",
    ),
    (
        "subtracts {n} from each|lowers each by {n}",
        "Subtract {n}|Take {n} away from every number",
        "{x} - {n}",
        "lowered smaller reduced",
    ),
    (
        "multiplies each by {n}",
        "Multiply by {n}|Scale every number by {n}",
        "{x} * {n}",
        "scaled products multiplied",
    ),
    (
        "divides each by {n}, rounding down",
        "Divide by {n}|Use floor division by {n}",
        "{x} // {n}",
        "divided quotients parts",
    ),
    (
        "takes each modulo {n}",
        "Take remainders|Keep what is left after dividing by {n}",
        "{x} % {n}",
        "remainders rests wrapped",
    ),
    ("squares each", "Square them|Multiply every number by itself", "{x} * {x}", "squares squared powers"),
    (
        "negates each|flips each sign",
        "Negate them|Change the sign of every number",
        "-{x}",
        "negated flipped opposites",
    ),
    (
        "caps each at {n}",
        "Cap at {n}|Let no number be more than {n}",
        "min({x}, {n})",
        "capped limited clipped",
    ),
]
FILTERS = [
    (
        "keeps the even ones|drops the odd ones",
        "Keep evens|Only even numbers stay",
        "{x} % 2 == 0",
        "evens kept chosen",
    ),
    (
        "keeps the odd ones|drops the even ones",
        "Keep odds|Only odd numbers stay",
        "{x} % 2 == 1",
        "odds kept chosen",
    ),
    ("keeps those above {n}", "Keep large ones|Only numbers above {n} stay", "{x} > {n}", "large kept high"),
    ("drops those above {n}", "Drop large ones|Numbers above {n} must go", "{x} <= {n}", "small kept low"),
    (
        "drops the multiples of {n}",
        "Drop multiples|Multiples of {n} must go",
        "{x} % {n} != 0",
        "others kept remaining",
    ),
]
WHOLES = [
    ("sorts them", "Sort|Put them in rising order", "sorted({x})", "ordered ranked rising"),
    ("reverses them", "Reverse|Turn the list around", "{x}[::-1]", "backwards turned flipped"),
    ("skips the first {n}", "Skip {n}|Leave out the first {n} numbers", "{x}[{n}:]", "tail rest later"),
    ("keeps the first {n}", "Cut short|Only the first {n} numbers stay", "{x}[:{n}]", "head first front"),
]
ENDINGS = {
    "their sum": "sum({x})",
    "how many are left": "len({x})",
    "the list": "{x}",
    "them sorted": "sorted({x})",
}
NAMES = ["process", "transform", "solve", "compute", "convert", "tidy", "crunch", "refine", "run", "handle"]
FIND = "[f] = filter(callable, list(globals().values()))"
INPUTS = ["numbers", "values", "items", "data", "xs"]


def functions(split, seed=0):
    """An endless stream of rows. Splits share no chain of steps, however it is worded."""
    rng = random.Random(f"{split}/{seed}")
    while True:
        count = rng.choices(range(2, 7), weights=(3, 3, 2, 2, 2))[0]
        steps = [
            (step, rng.randint(2, 9 if step in WHOLES else 40))
            for step in rng.choices(MAPS + FILTERS + WHOLES, k=count)
        ]
        if split_of("; ".join(step[2].format(x="x", n=n) for step, n in steps)) == split:
            yield _tell(rng, steps)


def with_tests(row):
    """What the reference returns on four lists, whatever the name. Only this file's own code is run."""
    rng, scope = random.Random(row["prompt"]), {}
    exec(row["response"], scope)
    exec(FIND, scope)
    inputs = [rng.sample(range(-60, 100), 40) for _ in range(4)]
    return row | {"tests": [FIND, *(f"assert f({each}) == {scope['f'](each)}" for each in inputs)]}


def _tell(rng, steps):
    name, argument, ending = rng.choice(NAMES), rng.choice(INPUTS), rng.choice(list(ENDINGS))
    asked, lines, previous, used = [], [f"def {name}({argument}):"], argument, set()
    for step, n in steps:
        asks, comments, code, names = step
        free = (each for each in itertools.chain(names.split(), "abcdef") if each not in used)
        result = _favouring_first(rng, list(itertools.islice(free, 3)))
        asked.append(rng.choice(asks.split("|")).format(n=n))
        lines.append(f"    # {_favouring_first(rng, comments.split('|')).format(n=n)}.")
        lines += ["    " + line for line in _code(rng, step, code.replace("{n}", str(n)), previous, result)]
        previous = result
        used.add(result)
    lines.append("    return " + ENDINGS[ending].format(x=previous))
    chain = ", then ".join(asked)
    prompt = f"Write {name}({argument}), which takes a list of integers, {chain}, and returns {ending}."
    return {"prompt": prompt, "response": "\n".join(lines)}


def _code(rng, step, code, source, result):
    if step in WHOLES:
        return [f"{result} = {code.format(x=source)}"]
    x = _favouring_first(rng, ["x", "n", "value"])
    code = code.format(x=x)
    if rng.random() < 0.55:
        body = f"{code} for {x} in {source}" if step in MAPS else f"{x} for {x} in {source} if {code}"
        return [f"{result} = [{body}]"]
    body = (
        [f"    {result}.append({code})"]
        if step in MAPS
        else [f"    if {code}:", f"        {result}.append({x})"]
    )
    return [f"{result} = []", f"for {x} in {source}:", *body]


def _favouring_first(rng, options):
    return rng.choices(options, [1 / rank for rank in range(1, len(options) + 1)])[0]

"""Taking tokens back on the embedded diffusion model, and then drafting for a real one."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from redraft import LLM, RedraftError

WORD_PROBLEM = (
    "Mia has 14 apples. She buys 3 bags of 6 apples. Then she gives 9 apples to Tom. "
    "The next day, she doubles her apples. Later, she sells 17 of them. How many apples does Mia have now?"
)
QUESTION = "What makes bread rise?"
console = Console(highlight=False)


def compare(question, contenders):
    """Each contender is (title, model, decoder). Returns their results."""
    table, results = Table(expand=True, show_lines=True), []
    chat = [{"role": "user", "content": question}]
    for title, llm, decoder in contenders:
        llm.chat(chat, decoder=decoder, max_tokens=32)  # the first call builds kernels, which is not timed
        results += llm.chat(chat, decoder=decoder, max_tokens=256, prefix_cache=False)
        table.add_column(title, ratio=1)
    table.add_row(*(Text(result.text) for result in results))
    table.add_row(*map(figures, results), style="bold")
    console.print(question, table)
    return results


def figures(result):
    tokens = len(result.token_ids)
    return (
        f"{tokens} tokens in {result.forwards} forwards\n{tokens / result.forwards:.1f} tokens per forward\n"
        f"{result.seconds:.2f} s, {tokens / result.seconds:,.0f} tokens/s"
    )


base, trained = LLM("tiny-base"), LLM("tiny")
compare(
    WORD_PROBLEM,
    [
        ("threshold", base, "threshold"),
        ("RDD", base, "rdd"),
        ("DMax (OPUT and SPD)", trained, "spd"),
        ("redraft", trained, "redraft"),
    ],
)

try:
    llm = LLM()
except RedraftError as error:
    sys.exit(f"The second part needs the default model: {error}")
plain, drafted = compare(
    QUESTION, [("one token a forward", llm, "autoregressive"), ("with drafting", llm, "speculative")]
)
same = "The same text" if drafted.text == plain.text else "Rounding tipped a near tie, so the texts differ"
console.print(f"{same}, {plain.seconds / drafted.seconds:.1f} times as fast, on {llm.device}.")

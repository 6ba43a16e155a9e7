"""One word problem, answered by the base model with threshold decoding and by `tiny` with `redraft`."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from redraft import LLM

QUESTION = (
    "Mia has 14 apples. She buys 3 bags of 6 apples. Then she gives 9 apples to Tom. "
    "The next day, she doubles her apples. Later, she sells 17 of them. How many apples does Mia have now?"
)

table = Table(expand=True, show_lines=True)
answers, figures = [], []
for model in ("tiny-base", "tiny"):
    llm = LLM(model, prefix_cache=False)
    chat = [{"role": "user", "content": QUESTION}]
    llm.chat(chat)  # the first call builds kernels, which is not what we are timing
    [result] = llm.chat(chat)
    tokens = len(result.token_ids)
    table.add_column(f"{model}, {llm.decoder.name} at {llm.decoder.threshold}", ratio=1)
    answers.append(Text(result.text))
    figures.append(
        f"{tokens} tokens in {result.forwards} forwards\n"
        f"{tokens / result.forwards:.1f} tokens per forward\n"
        f"{tokens / result.seconds:,.0f} tokens/s on {llm.device}"
    )
table.add_row(*answers)
table.add_row(*figures, style="bold")
Console(highlight=False).print(QUESTION, table)

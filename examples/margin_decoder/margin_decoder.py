"""A decoder that lives outside Redraft. Installing this folder registers it as `margin`."""

from dataclasses import dataclass

from redraft.decoding import Canvas, Decoder, Read, Steps, check_range, check_types, or_most_confident


@dataclass(frozen=True)
class Margin(Decoder):
    """Commits every mask whose likeliest token leads the runner-up by at least `lead`."""

    name = "margin"
    needs_entropy = True  # which also asks the engine for margins
    lead: float = 0.8

    def __post_init__(self) -> None:
        check_types(self)
        check_range(self, "lead", 0, 1)

    def fill(self, canvas: Canvas, block: range) -> Steps:
        yield from self.anchor(canvas, block)  # does something only on a shifted model, such as Dream
        while len(masks := canvas.masks_in(block)):
            prediction = yield Read(block, masks)  # one forward, with an entry for each of `masks`
            chosen = or_most_confident(prediction.margin >= self.lead, prediction.margin, canvas)
            canvas.commit(masks[chosen], prediction.tokens[chosen], prediction.confidence[chosen])


if __name__ == "__main__":
    from redraft import LLM

    question = "Sam has 30 stamps. He loses 12. Then he buys 5 more. How many are left?"
    [result] = LLM("tiny").chat([{"role": "user", "content": question}], decoder=Margin(lead=0.9))
    print(f"{result.text}\n({result.forwards} forwards)")

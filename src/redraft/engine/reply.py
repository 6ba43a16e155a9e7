"""A chat request's answer as reasoning, text and tool calls."""

from redraft.checkpoint.reply_parser import Reply, ReplyParser
from redraft.checkpoint.tools import Tools
from redraft.engine.output import Output


class ReplyReader:
    """Follows an output. Some markers are control tokens, which its text lacks, so they are put back."""

    def __init__(self, output: Output, tools: Tools | None) -> None:
        self.output, tokenizer = output, output.tokenizer
        self._unseen = {index: text for text, index in tokenizer.markers.items()}
        is_reasoning = tokenizer.opens_reasoning(output.prompt)
        self._parser = ReplyParser(tokenizer.call_format, tools, is_reasoning, self._unseen.values())
        self._characters = self._tokens = 0  # read so far

    def read(self) -> Reply:
        """What has become final since the last reading."""
        output = self.output
        ended = output.finish_reason is not None
        text, tokens, marked = output.settled, output.settled_tokens, ""
        for index in range(self._tokens, tokens):
            if marker := self._unseen.get(output.token_ids[index]):
                marked += text[self._characters : output.starts[index]] + marker
                self._characters = max(self._characters, output.starts[index])
        marked += text[self._characters :]
        self._characters, self._tokens = len(text), tokens
        return self._parser.feed(marked, ended)


def read_reply(output: Output, tools: Tools | None) -> Reply:
    return ReplyReader(output, tools).read()

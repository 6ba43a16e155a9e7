"""Groups of flags that several commands take."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from redraft import DEFAULT_MODEL
from redraft.errors import RedraftError, one_line, require
from redraft.utils.files import decode_text
from redraft.utils.modules import importing

if TYPE_CHECKING:
    from redraft.batch.cluster import Cluster
    from redraft.engine.options import Options
    from redraft.llm import LLM

ROW_FORMATS = (
    ".jsonl, .json, .csv, .parquet, .arrow, .txt lines, a folder, "
    "or a hub dataset as owner/name:config:split."
)
DECODER_NAMES = [
    "vanilla", "threshold", "factor", "hierarchical", "entropy", "dream", "saber", "edit", "spd", "rdd",
    "redraft", "entropy_bound", "reshape", "autoregressive", "speculative",
]  # fmt: skip

PromptColumn = Annotated[
    str | None, Option(help="The prompts' column, or a template of columns such as '{context} {question}'.")
]
ResponseColumn = Annotated[str | None, Option(help="The answers' column, if it has another name.")]
Raw = Annotated[bool, Option("--raw", help="Skip the chat template.")]
RunCode = Annotated[bool, Option("--run-code", help="Let the model's code run on this machine.")]
Revision = Annotated[str | None, Option(help="A hub model's branch, tag or commit.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps.  [default: cuda if there is one]")]
Decoder = Annotated[
    str | None,
    Option(help=f"As name:key=value,...: {', '.join(DECODER_NAMES)}, or one that a package has registered."),
]
Cache = Annotated[str | None, Option(help="none, prefix, dual or features.  [default: dual]")]
MaxTokens = Annotated[int | None, Option(help="[default: 2048, or 256 on a bidirectional model]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]


def json_option(help: str) -> Any:
    return Option(help=help, parser=json.loads, metavar="JSON")


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[
        str | None, Option(help=f"A hub id, a folder, tiny or tiny-base.  [default: {DEFAULT_MODEL}]")
    ] = None
    revision: Revision = None
    adapter: Annotated[str | None, Option(help="A PEFT LoRA for the model: a folder or a hub id.")] = None
    drafter: Annotated[
        str | None, Option(help="A folder, a hub id or none.  [default: the model's own, if it has one]")
    ] = None
    device: Device = None
    dtype: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto"
    quantize: Annotated[str | None, Option(help="int8, fp8 or int4, applied while loading.")] = None
    calibrate: Annotated[
        bool | None, Option(help="Fit int4 to the model's own text, once.  [default: for small models]")
    ] = None
    tensor_parallel: Annotated[int, Option(help="Split the model over this many GPUs.")] = 1
    block_size: Annotated[int | None, Option(help="Positions decoded together.  [default: the model's]")] = (
        None
    )
    attention: Annotated[str | None, Option(help="full or block_causal, if the checkpoint does not say.")] = (
        None
    )
    grid: Annotated[str | None, Option(help="absolute or prompt_end, if the checkpoint does not say.")] = None
    max_batch: Annotated[int, Option(help="Requests decoded at once.")] = 64
    kv_tokens: Annotated[int | None, Option(help="Size of the KV pool.  [default: from free memory]")] = None
    prefix_cache: Annotated[bool, Option(help="Share finished blocks between requests.")] = True
    fused: Annotated[bool, Option(help="Use Redraft's own kernels, not plain PyTorch.")] = True

    def load(self) -> "LLM":
        with importing():
            from redraft.llm import LLM

        return LLM(**self.given())

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class ClusterFlags:
    ray: Annotated[bool, Option("--ray", help="Spread the work over the running Ray cluster.")] = False
    workers: Annotated[int | None, Option(min=1, help="With --ray.  [default: one a GPU, or a node]")] = None

    def load(self, source: ModelFlags) -> "LLM | Cluster":
        require(self.ray or self.workers is None, "--workers needs --ray")
        if not self.ray:
            return source.load()
        from redraft.batch.cluster import Cluster

        return Cluster(self.workers, **source.given())


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: MaxTokens = None
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False
    cache: Cache = None
    min_p: Annotated[float, Option(help="Sample only tokens at least this share as likely as the best.")] = (
        0.0
    )
    repetition_penalty: Annotated[float, Option(help="Above 1, discourages tokens of the text so far.")] = 1.0
    presence_penalty: Annotated[float, Option(help="Lowers the logit of each token in the answer.")] = 0.0
    frequency_penalty: Annotated[float, Option(help="The same, once for each time it occurs.")] = 0.0
    logit_bias: Annotated[Any, json_option('Added to logits, by token id: {"42": -100}.')] = None
    stop_token_ids: Annotated[list[int] | None, Option(help="End at this token. May be repeated.")] = None


@dataclass(frozen=True)
class DecodingFlags(SamplingFlags):
    decoder: Decoder = None


@dataclass(frozen=True)
class ReplyFlags:
    """What form an answer takes."""

    json_schema: Annotated[Path | None, Option(help="Answer in JSON that fits this file's schema.")] = None
    regex: Annotated[str | None, Option(help="Answer with text that matches this.")] = None
    choices: Annotated[list[str] | None, Option(help="Answer with one of these. Repeat it for each.")] = None
    grammar: Annotated[Path | None, Option(help="Answer by this file's Lark or GBNF grammar.")] = None
    chat_template_kwargs: Annotated[Any, json_option('For the template: {"enable_thinking": false}.')] = None

    def options(self) -> dict[str, Any]:
        return asdict(self) | {"json_schema": _read(self.json_schema), "grammar": _read(self.grammar)}


@dataclass(frozen=True)
class ToolFlags:
    tools: Annotated[Path | None, Option(help="A JSON file that lists tools, as OpenAI's API does.")] = None
    tool_choice: Annotated[str | None, Option(help="auto, none, required, or a tool's name.")] = None
    parallel_tool_calls: Annotated[bool, Option(help="Let an answer make several calls.")] = True

    def options(self) -> dict[str, Any]:
        choice: Any = self.tool_choice
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        try:
            tools = json.loads(text) if (text := _read(self.tools)) is not None else None
        except json.JSONDecodeError as error:
            raise RedraftError(f"{self.tools} is not valid JSON ({one_line(error)}); correct it") from None
        return asdict(self) | {"tools": tools, "tool_choice": choice}


def checked_options(given: dict[str, Any]) -> "Options":
    """Refuses all that can be, before the model loads."""
    from redraft.engine.options import parse_options

    options = parse_options(given)
    if options.constraint_name:
        from redraft.engine.grammar import check_without_model

        check_without_model(options)
    return options


def _read(path: Path | None) -> str | None:
    if path is None:
        return None
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise RedraftError(f"cannot read {str(path)[:80]} ({error.strerror}); name a file") from None


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer a parameter that is a dataclass as that dataclass's fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def expanded(**flags: Any) -> None:
        built = {
            name: group(**{key: flags.pop(key) for key in fields[name]}) for name, group in groups.items()
        }
        command(**built, **flags)

    flat = [
        flag for name, each in own.items() for flag in (fields[name].values() if name in groups else [each])
    ]
    expanded.__signature__ = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flat])  # type: ignore[attr-defined]
    expanded.__annotations__ = {flag.name: flag.annotation for flag in flat}
    return expanded

"""Models whose layers have windows, or differ from one another, against transformers on every path."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from redraft import LLM, RedraftError
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.model_loader import load_model
from redraft.checkpoint.shapes import LLADA_8B
from redraft.checkpoint.shard import Shard
from redraft.checkpoint.weights import StoredWeights
from redraft.cli.progress import progress_bar
from redraft.decoding.canvas import Canvas
from redraft.decoding.grid import CAUSAL, BlockGrid
from redraft.decoding.spans import Span, with_tree
from redraft.decoding.tree import ROOT, DraftTree
from redraft.models.families import FAMILIES
from redraft.runner.kv_cache import KVPool
from redraft.runner.model_runner import ModelRunner
from redraft.runner.packing import pack, pack_text
from redraft.training.batch import Noised, collate
from redraft.training.drafter.batch import Batch, windows_of
from redraft.training.drafter.recipe import DrafterRecipe
from redraft.training.drafter.trainer import DrafterTrainer
from support import random_llama

CPU = torch.device("cpu")
IDS = np.random.default_rng(0).integers(128, size=45).tolist()
GEMMA = {
    "sliding_window": 3,
    "query_pre_attn_scalar": 40,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
    },
}
SETTINGS = {"mistral": {"sliding_window": 7}, "gemma3_text": GEMMA}
MODELS = [*SETTINGS, "uneven"]


def uneven_shape(raw):
    """The first layer has twice the KV heads, and the second has wider heads, of which only part turns."""
    changes = [{"kv_heads": 4}, {"head_dim": 40, "query_scale": (40 / 16) ** 0.5}]
    return FAMILIES["llama"].shape(raw).with_layers(lambda index, spec: replace(spec, **changes[index]))


def make_uneven(folder):
    """Repeats heads and pads them with zeros, so that the Llama in `folder` computes what it did."""
    weights = load_file(folder / "model.safetensors")
    name = "model.layers.{}.self_attn.{}_proj.weight".format

    def by_head(change, key):
        rows = weights[key].T if "o_proj" in key else weights[key]
        rows = change(rows.unflatten(0, (-1, 16))).flatten(0, 1)
        weights[key] = (rows.T if "o_proj" in key else rows).contiguous()

    for part in "kv":
        by_head(lambda heads: heads.repeat_interleave(2, dim=0), name(0, part))
    for part in "qkvo":
        by_head(lambda heads: F.pad(heads, (0, 0, 0, 24)), name(1, part))
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, model_type="uneven")


def edit_config(folder, without=(), **changes):
    raw = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: raw[key] for key in raw if key not in without}))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """name -> its folder, and transformers' logits for a text"""

    def make(name):
        folder = tmp_path_factory.mktemp(name)
        model = random_llama(
            folder, model_type=name if name in SETTINGS else "llama", **SETTINGS.get(name, {})
        )
        if name == "uneven":
            make_uneven(folder)
        return folder, torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "uneven", replace(FAMILIES["llama"], shape=uneven_shape))
        yield {name: make(name) for name in MODELS}


def assert_close(ours, expected):
    torch.testing.assert_close(ours.cpu(), expected, atol=2e-4, rtol=0)


def plain_runner(folder, shard=None, device=CPU, **traits):
    """With the weights as they were read, as in training."""
    source = open_checkpoint(folder)
    config = replace(source.config, **traits)
    model = load_model(
        config, source.family.names, StoredWeights(folder), device, torch.float32, shard=shard or Shard()
    )
    return ModelRunner(model.requires_grad_(False), KVPool(model.config, 96, device, torch.float32))


@torch.inference_mode()
def runner_on(path, folder):
    """The runner, and how it scores a step."""
    if path != "triton":
        runner = LLM(folder, device="cpu", fused=path == "cpu", kv_tokens=96).engine.runner
        return runner, lambda step: runner.model.head(runner.hidden(step))
    pytest.importorskip("triton")
    from redraft.runner.triton_runner import TritonRunner

    plain = plain_runner(folder, device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    runner = TritonRunner(plain.model, plain.pool)

    def score(step):
        buffers = runner.stage(step)
        buffers.send()
        return runner.model.head(runner.forward(buffers)[: len(step.rows)])

    return runner, score


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("path", ["plain", "cpu", "triton"])
@pytest.mark.parametrize("name", MODELS)
@torch.inference_mode()
def test_a_prompt_and_then_a_draft_tree_get_transformers_logits(name, path, models):
    """The tree is deeper than Gemma's window, and the text lies in pages out of order."""
    folder, expected = models[name]
    runner, score = runner_on(path, folder)
    length, pages = 10 if path == "triton" else 44, [[2, 0, 1]]
    canvas, fed = Canvas(IDS[: length + 1], 64, CAUSAL, 0), np.arange(length)
    prompt = Span(0, length, fed + 1, fed, grid=CAUSAL)
    assert_close(score(pack([canvas], [prompt], pages)), expected(IDS[:length]))

    tree = DraftTree()
    for token, parent in enumerate((ROOT, ROOT, 1, 0, 2, 4, 5)):
        tree.add(parent, token, 0)
    root = Span(length, length + 1, np.array([length + 1]), np.array([length]), grid=CAUSAL)
    branch, rows = [1, 2, 4, 5, 6], [0, 2, 3, 5, 6, 7]
    logits = score(pack([canvas], [with_tree(root, tree)], pages))
    assert_close(logits[rows], expected(IDS[: length + 1] + branch)[length:])

    before = [runner.pool.read(layer, pages[0], 3) for layer in (0, 1)]
    runner.copy_slots(np.arange(64, 67), np.arange(3))
    for layer, kv in enumerate(before):
        assert torch.equal(runner.pool.read(layer, [0], 3), kv)


@pytest.mark.parametrize("name", MODELS)
def test_every_decoder_gives_transformers_greedy_text(name, models):
    folder, expected = models[name]
    llm, prompts = LLM(folder), [IDS[:5] * 4, IDS]
    for decoder in ("autoregressive", "speculative"):
        results = llm.generate(prompts, max_tokens=30, ignore_eos=True, decoder=decoder)
        for prompt, result in zip(prompts, results, strict=True):
            choices = expected(prompt + result.token_ids).argmax(dim=-1)
            assert result.token_ids == choices[len(prompt) - 1 : -1].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_four_shards_sum_to_the_whole(name, models):
    folder, expected = models[name]
    parts, barrier = {}, threading.Barrier(4, timeout=60)

    def logits(runner):
        def total(part):
            parts[runner] = part
            barrier.wait()
            whole = sum(parts.values())
            barrier.wait()
            return whole

        runner.sum_shards_with(total)
        return runner.logits(pack_text(IDS, runner.model.config))

    with ThreadPoolExecutor(4) as threads:
        first, *_ = threads.map(logits, [plain_runner(folder, Shard(rank, 4)) for rank in range(4)])
    assert_close(first, expected(IDS))


@pytest.mark.parametrize(("block", "together"), [(1, 1), (4, 4), (4, 12)])
@pytest.mark.parametrize("name", MODELS)
def test_training_attends_as_decoding_does(name, block, together, models):
    """In blocks, as after `convert`. With no noise, both copies of the text must give its own logits."""
    runner = plain_runner(models[name][0], block_size=block)
    model, text, start = runner.model, np.array(IDS[:36]), 12
    weights = (np.arange(len(text)) >= start).astype(float)
    example = Noised(text, text, weights > 0, weights, start, BlockGrid(block, 0), BlockGrid(together, 0))
    trained = model.head(collate([example], model.config, CPU).hidden(model))[: len(text) - start]
    assert_close(trained, runner.logits(pack_text(text.tolist(), model.config))[start - 1 : -1])


def test_a_drafter_of_gemmas_layers_drafts_as_it_was_trained_to(models, drafter_settings, tmp_path):
    folder, output = models["gemma3_text"][0], tmp_path / "drafter"
    own = {"model": str(folder), "output": str(output), "corpus": None, "steps": 2, "answer_tokens": 12}
    trainer = DrafterTrainer(DrafterRecipe(**drafter_settings | own | {"layers": (0, 1)}), None, progress_bar)
    list(trainer.run())
    index = next(
        index for index in range(1, 8) if len(trainer.corpus.replies()[index]) > 1
    )  # a greedy answer
    [window] = windows_of(trainer.corpus, [index])
    batch = Batch(trainer.drafter, trainer.parts, trainer.corpus, [window])
    expected = batch.run(batch.copies)[1].hidden[0]

    llm, drafted = LLM(folder, drafter=output, fused=False), []
    llm.engine.drafter.drafter.register_forward_hook(lambda _, __, out: drafted.append(out.hidden[0]))
    prompt = trainer.corpus[index].tokens[: window.roots[0]].tolist()
    llm.generate([prompt], max_tokens=12, decoder="speculative:adaptive=false")
    assert (drafted[0] - expected).norm() < 0.03 * expected.norm()  # the stored drafter is in int8


def test_a_blocks_rows_share_the_start_of_their_window():
    config = replace(LLADA_8B, layers=1, heads=1, kv_heads=1, head_dim=12)
    pool = KVPool(config.with_layers(lambda _, spec: replace(spec, window=3)), 32, CPU, torch.float32)
    span = Span(0, 12, np.r_[1:9, [12] * 4], None, grid=CAUSAL, open_from=8)
    zeros = torch.zeros(12, 1, 12)
    shares = pool.for_step([span], [[0]])[0](zeros, zeros, torch.eye(12)[:, None], 3)
    seen = [row.nonzero().flatten().tolist() for row in shares[:, 0]]
    assert seen[6:] == [[4, 5, 6], [5, 6, 7], *[[6, 7, 8, 9, 10, 11]] * 4]


def test_gemmas_older_config_keys_describe_the_same_model(models, tmp_path):
    folder = shutil.copytree(models["gemma3_text"][0], tmp_path / "model")
    older = {"rope_theta": 900.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 2}
    without = ("rope_parameters", "layer_types", "tie_word_embeddings")
    edit_config(folder, without, rope_scaling={"rope_type": "linear", "factor": 4.0}, **older)
    assert (
        open_checkpoint(folder).config.layer_specs
        == open_checkpoint(models["gemma3_text"][0]).config.layer_specs
    )
    assert_close(LLM(folder).logits(IDS), models["gemma3_text"][1](IDS))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mistral", {"sliding_window": 0}, "window must be at least 1"),
        ("mistral", {"sliding_window": "wide"}, "window must be an integer"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"layer_types": ["sliding_attention"]}, "each of the 2 layers"),
        ("gemma3_text", {"query_pre_attn_scalar": -1}, "must be positive"),
    ],
)
def test_what_is_not_implemented_is_refused(name, changes, message, models, tmp_path):
    edit_config(folder := shutil.copytree(models[name][0], tmp_path / "model"), **changes)
    with pytest.raises(RedraftError, match=message):
        LLM(folder)

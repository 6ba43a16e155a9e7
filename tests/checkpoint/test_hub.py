"""The real hub client, against a hub on this machine."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import tqdm
from safetensors.torch import save_file

from redraft import LLM, RedraftError
from redraft.checkpoint.checkpoint import describe_checkpoint, open_checkpoint
from redraft.training.recipe import load_recipe
from redraft.training.trainer import Trainer
from support import GOLDEN, edited_copy, golden_llm, write_rows

MODEL, COMMIT = "someone/model", "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        name = path.rpartition("/")[2]
        if MODEL not in path:
            self.reply(404, error="RepoNotFound")
        elif "/revision/" in path and name not in ("main", "v1"):
            self.reply(404, error="RevisionNotFound")
        elif "/tree/" in path:
            tree = [{"type": "file", "path": k, "size": len(v), "oid": etag(v)} for k, v in files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": MODEL, "sha": COMMIT, "siblings": siblings}).encode())
        elif hub.gated:
            self.reply(401, error="GatedRepo")
        else:
            hub.sent.add(name)
            self.reply(200, files[name])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": etag(body), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = edited_copy("sdar", tmp_path / "hub", {"block_size": 8})
        server.gated, server.sent = False, set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_shards_that_the_index_names_are_fetched_and_only_in_the_second_step(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "weights-1.safetensors")
    (hub.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "weights-1.safetensors"}}')
    for unwanted in ("model-fp32.safetensors", "modeling.py"):
        (hub.folder / unwanted).touch()

    def large_files():
        return {name for name in hub.sent if name.endswith((".py", ".safetensors"))}

    assert not describe_checkpoint(MODEL).downloaded and not large_files()
    assert (
        LLM(MODEL, device="cpu").logits([3, 4, 5]).allclose(golden_llm("sdar").logits([3, 4, 5]), atol=1e-4)
    )
    assert large_files() == {"weights-1.safetensors"}


def restate(hub, **changes):
    path = hub.folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_missing_trait_is_asked_for_before_the_download(hub):
    restate(hub, block_size=None, vocab_size=10**6)
    with pytest.raises(RedraftError, match="--block-size"):
        open_checkpoint(MODEL)
    assert "model.safetensors" not in hub.sent


def test_a_model_that_cannot_fit_is_refused_before_the_download(hub, tmp_path):
    restate(hub, vocab_size=10**11)
    with pytest.raises(RedraftError, match=" GB"):
        LLM(MODEL)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b"}])
    recipe = load_recipe(model=MODEL, data=str(tmp_path / "rows.jsonl"), output=str(tmp_path / "out"))
    with pytest.raises(RedraftError, match=r"needs about [\d.]+ GB"):
        Trainer(recipe)
    assert "model.safetensors" not in hub.sent


def test_the_first_download_is_shown_and_later_loads_are_silent(hub, monkeypatch, capsys, caplog):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # draws bars outside a terminal too
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    open_checkpoint(MODEL)
    assert "100%" in capsys.readouterr().err and "downloading the weights" in caplog.text
    caplog.clear()
    open_checkpoint(MODEL)
    assert not capsys.readouterr().err and not caplog.text


def test_a_cache_that_another_tool_filled_serves_offline(hub, monkeypatch):
    snapshot_download(MODEL, ignore_patterns=["vocab.json", "merges.txt"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(MODEL, with_code=True).downloaded


@pytest.mark.parametrize("lacking", ["*", "model.safetensors", "chat_template.jinja"])
def test_a_model_that_is_not_all_cached_is_refused_offline_with_an_offer_of_tiny(lacking, hub, monkeypatch):
    if lacking != "*":
        snapshot_download(MODEL, ignore_patterns=[lacking])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RedraftError, match=r"connection.*tiny"):
        open_checkpoint(MODEL)


def test_an_unreachable_hub_is_one_clear_error(monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route\nand much more")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    with pytest.raises(RedraftError, match=r"cannot be downloaded \(no route\)"):
        LLM(MODEL)


def test_the_hubs_refusals_are_told_apart(hub):
    with pytest.raises(RedraftError, match="neither a folder nor a model"):
        open_checkpoint("someone/else")
    with pytest.raises(RedraftError, match="no revision 'v2'"):
        open_checkpoint(MODEL, revision="v2")
    hub.gated = True
    with pytest.raises(RedraftError, match=r"is gated; accept its terms at \S+someone/model.*hf auth login"):
        open_checkpoint(MODEL, revision="v1")


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "a"], ["chat"], ["bench"], ["check"], ["eval", "--limit", 1],
        ["tune", "--data", "rows.jsonl"], ["serve", "--port", 0], ["quantize", "--output", "out"],
        ["convert", "--output", "out"],
        ["distill", "--prompts", "rows.jsonl", "--output", "out"],
        ["train", "--data", "rows.jsonl", "--output", "out"],
    ],
    ids=lambda command: command[0],
)  # fmt: skip
def test_every_command_asks_for_the_revision(command, hub, redraft, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"a{number}", "response": "b"} for number in range(200)])
    outcome = redraft(*command, "--model", MODEL, "--revision", "v2")
    assert outcome.status == 1 and "no revision 'v2'" in outcome.err


def test_new_weights_and_adapters_come_from_a_revision_too(hub):
    module = "base_model.model.model.layers.0.mlp.down_proj"
    factors = {f"{module}.lora_A.weight": torch.ones(1, 80), f"{module}.lora_B.weight": torch.ones(48, 1)}
    save_file(factors, hub.folder / "adapter_model.safetensors")
    (hub.folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 1}')
    llm = LLM(MODEL, revision="v1", device="cpu")
    with pytest.raises(RedraftError, match="no revision 'v2'"):
        llm.update_weights(MODEL, revision="v2")
    assert not LLM(MODEL, adapter=f"{MODEL}@v1", device="cpu").logits([3, 4]).allclose(llm.logits([3, 4]))
    with pytest.raises(RedraftError, match="no revision 'v2'"):
        LLM(MODEL, adapter=f"{MODEL}@v2")


def test_an_unreadable_format_or_a_foreign_adapter_is_refused_before_the_download(hub):
    with pytest.raises(RedraftError, match="does not fit this model"):
        LLM(MODEL, adapter=GOLDEN / "nemotron" / "linear_spec_lora")
    shutil.rmtree(constants.HF_HUB_CACHE)
    restate(hub, quantization_config={"quant_method": "gptq", "bits": 3})
    with pytest.raises(RedraftError, match="bits=3"):
        LLM(MODEL)
    assert "model.safetensors" not in hub.sent


def test_the_default_model_starts_from_the_cache_without_asking_the_hub(hub, monkeypatch):
    monkeypatch.setattr("redraft.checkpoint.hub.DEFAULT_MODEL", MODEL)
    folder = open_checkpoint(MODEL).folder
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it asked"))
    assert open_checkpoint(MODEL).folder == folder

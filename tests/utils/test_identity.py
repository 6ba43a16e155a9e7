import json
import os
import shutil
from dataclasses import dataclass

import pytest
from safetensors.torch import load_file, save_file

from redraft import RedraftError
from redraft.checkpoint import identity
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.identity import model_identity, weights_digest
from redraft.utils.files import claim_output, locked
from redraft.utils.identity import differences, digest, settings_identity
from support import GOLDEN, edited_copy


def nudge(weights):
    weights[min(weights)].flatten()[-1] += 1


def test_the_weights_digest_follows_content_and_not_files(tmp_path):
    tensors = load_file(GOLDEN / "sdar" / "model.safetensors")
    places = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert weights_digest(tmp_path) == weights_digest(GOLDEN / "sdar")
    assert weights_digest(edited_copy("sdar", tmp_path / "other", tensors=nudge)) != weights_digest(tmp_path)


def test_weights_are_read_again_only_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(identity, "SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(identity, "SETTLED_SECONDS", -1)
    reads, read = [], identity._tensor_digests
    monkeypatch.setattr(identity, "_tensor_digests", lambda path: reads.append(path) or read(path))
    folder = edited_copy("sdar", tmp_path / "model")
    first = weights_digest(folder)
    assert weights_digest(folder) == first and len(reads) == 1

    # As `cp -p` does it: the size and the modification time stay.
    path, other = folder / "model.safetensors", edited_copy("sdar", tmp_path / "other", tensors=nudge)
    before = path.stat()
    shutil.copyfile(other / path.name, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights_digest(folder) == weights_digest(other) != first

    for entry in (tmp_path / "cache" / "redraft").iterdir():
        entry.write_text("{")
    assert weights_digest(folder) == weights_digest(other)


def test_differences_are_named(tmp_path):
    folder = edited_copy("llada_moe", tmp_path / "renamed")
    original = model_identity(open_checkpoint(GOLDEN / "llada_moe"))
    assert differences(original, model_identity(open_checkpoint(folder))) == []
    (folder / "generation_config.json").write_text('{"eos_token_id": [7]}')
    changed = differences(original, model_identity(open_checkpoint(folder, block_size=5)))
    assert changed[0].startswith("the end tokens (") and changed[1:] == [
        "the model's block_size (unset, now 5)"
    ]
    assert differences({"the data": digest(1), "stop": ("a",)}, {"the data": digest(2), "stop": ["a"]}) == [
        "the data"
    ]


def test_a_new_setting_at_its_default_changes_no_identity():
    @dataclass
    class Earlier:
        size: int

    @dataclass
    class Later(Earlier):
        shape: str = "round"

    assert settings_identity(Earlier(1)) == settings_identity(Later(1)) != settings_identity(Later(1, "flat"))


def test_an_output_has_one_writer_under_any_of_its_names(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "runs")
    with (
        claim_output(tmp_path / "runs" / "out", overwrite=True),
        pytest.raises(RedraftError, match="another run is writing"),
        locked(tmp_path / "link" / "out"),
    ):
        pass
    with locked(tmp_path / "runs" / "out"):
        pass
    assert not list((tmp_path / "runs").iterdir())

"""A decoder from outside Redraft: the one in examples/, and some that are registered wrongly."""

import json
import runpy
from pathlib import Path

import pytest

from redraft import LLM, Decoder, RedraftError
from redraft.decoding import DECODERS, available_decoders, parse_decoder
from redraft.decoding.registry import registered
from third_party import CHAT, EXAMPLE


def register(site, package, entry):
    (folder := site / f"{package}-1.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(f"[redraft.decoders]\n{entry}\n")


def test_a_class_or_an_instance_needs_no_registering():
    margin, llm = runpy.run_path(str(EXAMPLE / "margin_decoder.py"))["Margin"], LLM("tiny")
    [usual], [same], [hasty] = (llm.chat(CHAT, decoder=each) for each in (margin, margin(), margin(lead=0)))
    assert usual.text.endswith("The answer is 23.") and usual.token_ids == same.token_ids
    assert hasty.forwards < usual.forwards


def test_eval_sweeps_it_and_its_results_open_once_it_is_uninstalled(installed, site, redraft):
    words = ["eval", "--model", "tiny", "--limit", 2, "--max-tokens", 64]
    outcome = redraft(*words, "--decoder", "margin:lead=0/0.9", "--output", "out.json")
    assert outcome.status == 0, outcome.err
    hasty, careful = json.loads(Path("out.json").read_text())["runs"]
    assert (hasty["decoder"], careful["decoder"]) == ("margin:lead=0", "margin:lead=0.9")
    assert hasty["metrics"]["tokens_per_forward"] > careful["metrics"]["tokens_per_forward"]

    site.rename(site.with_name("gone"))
    registered.cache_clear()
    assert "unknown decoder 'margin'" in redraft(*words, "--decoder", "margin").err
    outcome = redraft(*words, "--compare", "out.json", "--report", "out.html")
    assert outcome.status == 0 and "margin:lead=0/0.9" in outcome.out


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["mine = absent_module:Mine"], "cannot be imported from absent_module:Mine"),
        (["mine = json:loads"], "must be a subclass of redraft.Decoder"),
        (["mine = redraft:SPD"], "with name = 'mine'"),
        (["mine = one:Mine", "mine = other:Mine"], "is both one:Mine and other:Mine"),
        (["mines = one:Mine"], "did you mean 'mines'"),
    ],
)
def test_a_wrong_entry_is_explained_and_harms_no_other_decoder(entries, message, site):
    for index, entry in enumerate(entries):
        register(site, f"package{index}", entry)
    with pytest.raises(RedraftError, match=message):
        parse_decoder("mine")
    assert available_decoders() == DECODERS


def test_a_package_cannot_replace_a_built_in_decoder(installed, site, caplog):
    register(site, "other", "spd = margin_decoder:Margin")
    found = available_decoders()
    assert found["spd"] is DECODERS["spd"] and found["margin"].name == "margin" and "ignored" in caplog.text


def test_a_spec_is_checked_against_the_types_of_a_decoder_that_checks_nothing(site):
    (site / "careless.py").write_text(
        "import dataclasses, redraft\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Mine(redraft.Decoder):\n"
        "    name = 'mine'\n"
        "    width: int = 2\n"
    )
    register(site, "careless", "mine = careless:Mine")
    assert parse_decoder("mine:width=3").width == 3
    with pytest.raises(RedraftError, match="width must be an integer"):
        parse_decoder("mine:width=wide")


def test_what_is_no_decoder_is_refused():
    class Nameless(Decoder):
        pass

    for given, message in [(Nameless, "needs a name"), (int, "subclass of"), (3, "subclass of")]:
        with pytest.raises(RedraftError, match=message):
            parse_decoder(given)

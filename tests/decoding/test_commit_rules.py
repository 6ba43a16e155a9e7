import subprocess
import sys

import pytest

from redraft import RDD, SPD, Factor, RedraftError, Threshold, Vanilla
from redraft.decoding import parse_decoder
from support import DECODERS, MASK, blank_canvas, run_scripted


@pytest.mark.parametrize(("steps", "counts"), [(3, [3, 3, 2]), (1, [8]), (None, [1] * 8), (20, [1] * 8)])
def test_vanilla_spreads_a_block_over_its_steps(steps, counts):
    trace = run_scripted(Vanilla(steps), blank_canvas(1, 8), lambda step, positions: (7, 0.5))
    assert [len(step.committed) for step in trace] == counts


def test_the_anchor_is_one_of_vanillas_steps():
    trace = run_scripted(Vanilla(3), blank_canvas(1, 8, anchored=True), lambda step, positions: (7, 0.5))
    assert [len(step.committed) for step in trace] == [1, 4, 3]


@pytest.mark.parametrize(
    ("confidence", "committed"), [([0.9, 0.78, 0.6, 0.3], [2, 3]), ([0.99, 0.99, 0.3, 0.99], [2, 3, 5])]
)
def test_factor_stops_at_the_first_rank_that_fails(confidence, committed):
    trace = run_scripted(Factor(1), blank_canvas(1), lambda step, positions: (7, 1 if step else confidence))
    assert trace[0].committed == committed


@pytest.mark.parametrize("spec", DECODERS)
def test_no_mask_survives_when_later_positions_are_the_most_confident(spec):
    canvas = blank_canvas(3)
    run_scripted(parse_decoder(spec), canvas, lambda step, positions: (7, positions / 20))
    assert MASK not in canvas.tokens


@pytest.mark.parametrize(
    ("spec", "decoder"),
    [
        ("vanilla", Vanilla()),
        ("threshold: threshold = .95", Threshold(0.95)),
        ("spd:threshold=0,accept=none,hybrid=false", SPD(0, None, hybrid=False)),
        ("rdd:factor=4,recovery_factor=1,rollbacks=2,sensitivity=0.5", RDD(4, 1, 2, 0.5)),
    ],
)
def test_specs_round_trip(spec, decoder):
    assert parse_decoder(spec) == decoder == parse_decoder(str(decoder))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("sdp", "did you mean 'spd'"),
        ("spd:treshold=1", "did you mean 'threshold'"),
        ("spd:threshold=1.5", "between 0 and 1"),
        ("spd:threshold=nan", "must be a number"),
        ("spd:prefix=maybe", "true or false"),
        ("spd:0.5", "key=value"),
        ("spd:threshold=1,threshold=0", "once each"),
        ("vanilla:steps=0", "at least 1"),
        ("rdd:rollbacks=1.5", "an integer"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(RedraftError, match=message):
        parse_decoder(spec)


def test_decoders_and_the_command_line_import_no_torch():
    code = "import sys, redraft.cli, redraft.decoding.spans; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

import pytest

from redraft import Options, RedraftError
from redraft.runner.feature_cache import FeatureCache
from support import golden_llm, random_prompts, run

SETTINGS = {"max_tokens": 16, "decoder": "vanilla", "ignore_eos": True}


@pytest.mark.parametrize("family", ["llada", "dream", "llada_moe"])
def test_refreshing_at_every_step_is_exact(family):
    llm, prompts = golden_llm(family), random_prompts(2)
    exact = llm.generate(prompts, cache="none", **SETTINGS)
    assert llm.generate(prompts, cache="features", refresh_every=[1, 1], **SETTINGS) == exact


def test_between_refreshes_the_quarter_that_moved_most_is_recomputed(monkeypatch):
    recomputed, recompute = [], FeatureCache._recompute

    def recording(cache, layer, index, x, rotation, rows):
        recomputed.append(rows.tolist())
        recompute(cache, layer, index, x, rotation, rows)

    monkeypatch.setattr(FeatureCache, "_recompute", recording)
    llm = golden_llm("llada")
    [result] = llm.generate([[1, 2, 3]], cache="features", refresh_every=[3, 2], trace=True, **SETTINGS)
    first, second = (recomputed[layer :: llm.config.layers] for layer in (0, 1))
    assert [len(rows) for rows in first] == [19] * 16
    assert [len(rows) for rows in second[:7]] == [19, 4, 16, 3 + 4, 16, 4, 19]
    assert result.trace[0].committed[0] in second[1]


def test_it_shares_a_step_with_other_caches_and_is_refused_where_the_cache_is_exact():
    llm = golden_llm("llada")
    jobs = [
        (prompt, Options(cache=cache, **SETTINGS))
        for prompt, cache in zip(random_prompts(3), ["dual", "features", "none"], strict=True)
    ]
    assert run(llm, jobs) == [run(llm, [job])[0] for job in jobs]
    with pytest.raises(RedraftError, match="bidirectional"):
        golden_llm("sdar").generate([[1]], cache="features")

"""Keys and values that are kept between steps and shared between rows."""

from copy import deepcopy
from random import Random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.gradients import forking_model
from tooltune.inference.batch import DecodingBatch, Row
from tooltune.inference.decoding import decode
from tooltune.inference.model_setup import for_inference
from tooltune.inference.prefix_cache import PrefixCache, can_keep_prefixes


def play(model, prefixes):
    """Three steps of nine episodes over two tool lists. Gives their texts, and the tokens of each pass."""
    rng = Random(0)

    def tokens(count):
        return rng.choices(range(3, 64), k=count)

    lists = [tokens(90), tokens(61)]
    texts = [lists[number % 2] + tokens(rng.randint(3, 12)) for number in range(9)]
    computed = []
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel())):
        for _ in range(3):
            rows = [Row(text, rng.randint(2, 6), may_continue=True) for text in texts]
            list(decode(model, rows, [], batch_size=4, prefixes=prefixes))
            texts = [row.text + tokens(rng.randint(1, 9)) for row in rows]
    return texts, sum(computed)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_steps_with_a_kept_cache_give_the_same_tokens_for_a_fraction_of_the_work(kind):
    model = tiny.random_model(kind).eval()
    plain, plain_work = play(model, None)
    cached, cached_work = play(model, PrefixCache())
    assert cached == plain
    assert cached_work < plain_work / 2


@pytest.mark.parametrize("room", [0, 20_000, 70_000])
def test_a_cache_with_little_room_stays_inside_it_and_changes_no_token(room):
    model = tiny.random_model().eval()
    prefixes = PrefixCache(room)
    assert play(model, prefixes)[0] == play(model, None)[0]
    assert prefixes.bytes_held <= room


def test_the_start_of_a_text_outlives_its_end_and_texts_that_were_not_used():
    def states(tokens):
        return lambda start: torch.zeros(1, 2, 1, len(tokens) - start, 1)

    prefixes = PrefixCache(most_bytes=4 * 64)
    used = list(range(24))
    unused = [5] * 8
    newest = [7] * 16
    prefixes.keep(unused, states(unused))
    prefixes.keep(used, states(used))
    prefixes.keep(newest, states(newest))
    assert [prefixes.known(text) for text in (unused, used, newest)] == [0, 16, 16]


@pytest.mark.parametrize("kind", ["phi3", "lfm2", "gpt_oss"])
def test_a_model_whose_cache_cannot_be_cut_keeps_none(kind):
    assert not can_keep_prefixes(tiny.random_model(kind, **tiny.FAMILIES[kind]).config)


@pytest.mark.parametrize("kind", ["llama", "granitemoehybrid"])
def test_a_batch_holds_its_shared_prefix_once_and_decodes_as_generate_does(kind, monkeypatch):
    model, rng = forking_model(kind).eval(), Random(0)
    prefix = rng.choices(range(3, 64), k=300)
    rows = [Row(prefix + rng.choices(range(3, 64), k=rng.randint(1, 30)), rng.randint(2, 9)) for _ in range(10)]
    widths, step = [], DecodingBatch.step
    monkeypatch.setattr(
        DecodingBatch, "step", lambda self: (widths.append(self._cache.layers[0].keys.shape[2]), step(self))
    )
    with for_inference(model):
        list(decode(model, rows, [], batch_size=10, prefixes=PrefixCache()))
    assert 0 < max(widths) < 64
    for row in rows:
        ids = torch.tensor([row.prompt])
        wanted = model.generate(ids, max_new_tokens=row.limit, do_sample=False, eos_token_id=None)
        assert row.text == wanted[0].tolist()


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("dora", [False, True])
def test_scoring_changes_nothing_in_a_model_with_lora_on_a_tied_head(dora):
    lora = LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False, use_dora=dora)
    model, ids = get_peft_model(tiny.random_model(tie_word_embeddings=True), lora), torch.arange(9)[None]
    logits, before = model(ids).logits, deepcopy(model.state_dict())
    with for_inference(model), torch.no_grad():
        torch.testing.assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

"""Keys and values that are kept between steps and shared between rows."""

from random import Random

import pytest
import torch

from tests import tiny
from tooltune.generation.batch import Row
from tooltune.generation.decoding import decode
from tooltune.generation.prefix_cache import PrefixCache, can_keep_prefixes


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

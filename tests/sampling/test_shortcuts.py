from pathlib import Path

import pytest
import torch
import transformers

import unmask
from unmask.diffusion.masked import MaskedProcess
from unmask.diffusion.schedules import SCHEDULES
from unmask.networks import graphs
from unmask.networks.pretrained.masked import MaskedLanguageModel
from unmask.sampling.options import Sampling
from unmask.sampling.refreshing import Refresher
from unmask.sampling.reveal import counts_at, queue_of
from unmask.text.stories import is_valid

SAVED = Path(__file__).parents[1]


def ragged(model, rows=3, width=30):
    tokens = torch.randint(9, 99, (rows, width), generator=torch.Generator().manual_seed(0))
    present = torch.arange(width) < torch.tensor([width, width - 11, 7])[:rows, None]
    return tokens.masked_fill(~present, model.parts.tokenizer.specials.pad), present


def cached_and_whole(model, change, masked=slice(0)):
    """Both ways to the states of three places, two of which are in a row that outlives the first."""
    tokens, present = ragged(model)
    tokens[1, masked] = model.parts.tokenizer.specials.mask
    cache, live, wanted = Refresher(model.sampler, tokens, present, 4), torch.tensor([1, 2]), torch.tensor([2, 15, 33])
    with torch.no_grad():
        before = cache.predict(torch.arange(3), wanted + 30)
        tokens[1, 2] += change
        cache.predict(torch.arange(3), torch.tensor([9, 33, 61]))
        return before, cache.predict(live, wanted), model.sampler.hidden(tokens[live], present[live], wanted)


def test_our_attention_gives_a_stock_models_own_states(fp32, hub_folder):
    model = unmask.load(hub_folder, "cpu")
    (tokens, present), at, network = ragged(model), torch.tensor([0, 29, 40, 66]), model.parts.denoiser
    stock = network(tokens, present, at)  # with gradients, it runs as transformers wrote it
    with torch.no_grad():
        torch.testing.assert_close(network(tokens, present, at), stock, atol=1e-3, rtol=1e-3)
    assert network.can_refresh == (not hub_folder.name.startswith("mobilebert"))


@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "modernbert", "own"])
def test_a_cached_pass_is_exact_until_a_token_changes_and_then_follows_it(fp32, hub_folders, model, name):
    model = model if name == "own" else unmask.load(hub_folders[name], "cpu")
    _, cached, whole = cached_and_whole(model, 0)
    torch.testing.assert_close(cached, whole, atol=1e-4, rtol=1e-4)
    before, cached, whole = cached_and_whole(model, 1)
    assert (cached - whole).norm() < 0.3 * (before - whole).norm()


def test_a_row_that_is_mostly_masks_is_read_whole(fp32, model):
    _, cached, whole = cached_and_whole(model, 1, masked=slice(4, 18))
    torch.testing.assert_close(cached, whole, atol=1e-4, rtol=1e-4)
    _, cached, whole = cached_and_whole(model, 1, masked=slice(12, 18))
    assert not torch.allclose(cached, whole, atol=1e-4, rtol=1e-4)


def test_the_last_layer_runs_only_where_it_is_asked(hub_folders):
    model, sizes = unmask.load(hub_folders["bert"], "cpu"), []
    for layer in model.parts.denoiser.blocks():
        layer.output.dense.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0][..., 0].numel()))
    with torch.no_grad():
        model.sampler.hidden(*ragged(model), torch.tensor([4, 35]))
    assert sizes == [90, 2]


def test_an_architecture_with_its_own_attention_is_left_alone():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    network = MaskedLanguageModel(transformers.MPNetForMaskedLM(transformers.MPNetConfig(vocab_size=20, **sizes)))
    network.prepare_to_sample(4)
    assert not network.can_refresh


@pytest.mark.parametrize("order", ["random", "confidence"])
def test_refreshing_reads_fewer_tokens_and_still_writes_stories(model, order):
    def written(refresh):
        read = []
        with model.parts.denoiser.blocks()[0].register_forward_pre_hook(lambda _, x: read.append(x[0].shape[1])):
            results = model.generate(n=60, seed=0, order=order, refresh=refresh)
        return sum(read), sum(is_valid(result.text) for result in results), [result.text for result in results]

    (whole, valid, _), (fewer, still_valid, texts) = written(1), written(4)
    assert fewer < whole and still_valid >= valid - 10
    assert model.generate(n=2, seed=0, order=order, refresh=4)[1].text == texts[1]


def test_padding_to_a_few_shapes_changes_nothing(model):
    shapes = set()

    def hidden(tokens, present, at):
        shapes.add((*tokens.shape, len(at)))
        return model.sampler.hidden(tokens, present, at)

    for width in (21, 30):
        given = *ragged(model, width=width), torch.tensor([1, width + 2, 2 * width + 6])
        torch.testing.assert_close(graphs.bucketed(hidden, 99)(*given), model.sampler.hidden(*given), atol=1e-4, rtol=0)
    assert shapes == {(4, 32, 3)}


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def written_with(model, graphs=True):
    """The texts, and how many passes ran in Python."""
    passes = []
    with model.parts.denoiser.blocks()[0].register_forward_pre_hook(lambda *_: passes.append(1)):
        results = model.generate(["Mia", "Tom saw"], n=3, seed=0, length=12, graphs=graphs)
    return [result.text for result in results], len(passes)


@needs_cuda
@pytest.mark.parametrize("name", ["own", "modernbert", "bert", "roberta"])
def test_graphs_write_what_plain_passes_do(fp32, story_folder, hub_folders, name):
    model = unmask.load(hub_folders.get(name, story_folder), "cuda")
    (plain, passes), (first, _), _, (again, left) = (written_with(model, graphs=way) for way in (False, *[True] * 3))
    assert plain == first == again and passes >= 12 and left == 0


@needs_cuda
def test_graphs_follow_a_change_of_weights(story_folder):
    model = unmask.load(story_folder, "cuda")
    before, _ = written_with(model)
    down = model.parts.denoiser.blocks()[0].down
    down.weight = torch.nn.Parameter(-down.weight.data)
    assert before != written_with(model)[0] == written_with(model, graphs=False)[0]


@needs_cuda
def test_a_network_that_reads_values_back_is_not_recorded(story_folder):
    model = unmask.load(story_folder, "cuda")
    with model.parts.denoiser.final_norm.register_forward_hook(lambda _, __, out: out + 0 * out.sum().item()):
        texts, passes = written_with(model)
    assert passes >= 12 and texts == written_with(model, graphs=False)[0]


@pytest.mark.parametrize(
    ("folder", "options", "cause"),
    [
        ("format_1", {"graphs": True}, "needs a CUDA device"),
        ("format_1", {"graphs": True, "refresh": 2}, "cannot go with --refresh"),
        ("format_1", {"refresh": 2, "order": "ancestral"}, "steps through time"),
        ("format_2", {"refresh": 2}, "for models of plain text"),
        ("format_4", {"refresh": 2}, "does not apply"),
    ],
)
def test_a_shortcut_that_cannot_be_taken_is_refused(folder, options, cause):
    with pytest.raises(unmask.UnmaskError, match=cause):
        unmask.load(SAVED / folder, "cpu").generate("one", **options)


def test_a_spread_step_takes_evenly_spaced_masks():
    free, uniform = (torch.arange(40) >= 8).expand(20, -1), torch.rand(20, 40, generator=torch.manual_seed(0))
    steps = queue_of(free, uniform, Sampling(order="spread", steps=8))[:, :32].unflatten(1, (8, 4)).sort().values
    assert (steps >= 8).all() and (steps.diff() == 8).all()
    assert (steps[..., 0].diff().abs() >= 3).all() and len(steps[:, 0, 0].unique()) > 4


def test_a_shortcut_that_is_off_leaves_the_way_of_writing_alone():
    model = unmask.load(SAVED / "format_2", "cpu")
    assert model.settings({"refresh": 1, "graphs": False})[1].left_to_right


def test_a_recipe_holds_no_shortcut(quick_train):
    with pytest.raises(unmask.UnmaskError, match="given to a call"):
        quick_train(["one text"] * 99, set={"sampling.refresh": 4})


def test_a_model_that_counts_its_masks_is_left_alone():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": 20, "mask_token_id": 4, "pad_token_id": 1}
    config = transformers.EsmConfig(token_dropout=True, initializer_range=0.5, **ids, **sizes)
    network = MaskedLanguageModel(transformers.EsmForMaskedLM(config).eval())
    network.prepare_to_sample(4)
    assert not network.can_refresh


def test_spread_steps_are_equal_under_any_schedule():
    process, options = MaskedProcess(SCHEDULES["cosine"], 0), Sampling(order="spread", steps=8)
    assert [int(counts_at(process, torch.tensor(64 - 8 * step), step, options)) for step in range(8)] == [8] * 8

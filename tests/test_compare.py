"""`prep compare`, on pictures of three colours whose captions name a colour."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import prep
from prep.comparing.figures import Runs, difference, recall
from prep.comparing.heads import gradients, hits
from prep.comparing.pairs import Pairs
from tests.annotate.tiny import save_model
from tests.commands import prep_here

COLOURS = ("red", "green", "blue")


def picture(number):
    pixels = np.random.default_rng(number).integers(0, 90, (8, 8, 3), np.uint8)
    pixels[..., number % 3] += 160
    return Image.fromarray(pixels).resize((32, 32), Image.BICUBIC)


def row(number, shift=0):
    return {
        "image": picture(number),
        "caption": f"a {COLOURS[(number + shift) % 3]} dog",
        "right": int(not shift),
    }


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """In `all`, two thirds of the captions name the next colour. Its last three pictures are tested."""
    home = tmp_path_factory.mktemp("compare")
    rows = [row(number, shift=number >= 30) for number in range(90)] + [row(n) for n in range(100, 103)]
    prep.build_dataset(rows, home / "all", size=32, shard_size=40)
    prep.build_dataset([row(number) for number in range(100, 130)], home / "test", size=32)
    prep.open(home / "all").select(home / "right", where='"right" = 1', view=True)
    save_model("clip", home / "model")
    return home


def compare(home, *names, **flags):
    given = {
        "test": home / "test",
        "model": home / "model",
        "text_model": home / "model",
        "steps": 40,
        "seeds": 2,
    }
    return prep.compare([home / name for name in names], **given | flags)


def test_a_filter_beats_everything_and_a_random_part_and_leaks_stay_out(home):
    found = compare(home, "all", "right")
    everything, right = found.selections
    assert [(one["samples"], one["leaks"]) for one in found.selections] == [(90, 3), (30, 3)]
    assert everything["recall@1"] < 0.3 and right["random"]["recall@1"] < 0.4 and right["recall@1"] > 0.9
    assert (right["to_first"]["verdict"], right["to_random"]["verdict"]) == ("better", "better")
    assert everything["random"]["recall@1"] == everything["recall@1"]
    assert any("trained on pairs" in note for note in found.notes)
    assert "better than a random part" in repr(found)


def test_the_command_gives_the_same_figures_and_a_sweep_finds_the_cut(home):
    flags = "--test", home / "test", "--model", home / "model", "--text-model", home / "model", "--steps", 40
    printed = prep_here(
        "compare", home / "all", *flags, "--seeds", 2, "--sweep", '"right"', "--share", 0.3, "--json"
    )
    found = compare(home, "all", sweep='"right"', share=[0.3]).selections
    assert json.JSONDecoder().raw_decode(printed[printed.index('{\n  "selections') :])[0] == {
        "selections": found
    }
    assert (found[1]["samples"], found[1]["threshold"], found[1]["recall@1"] > 0.9) == (27, 1, True)


def test_weights_and_a_view_s_captions_count(home):
    plain, weighed, same = compare(
        home, "all", "all", "all", weights=["1", '1 + 9 * "right"', "1"]
    ).selections
    assert (weighed["samples"], weighed["recall@1"] > 0.9) == (90, True)
    assert (same["recall@1"], same["to_first"]["verdict"]) == (plain["recall@1"], "within noise")
    both = [row(number, shift) for number in range(30) for shift in (0, 1, 1)]
    prep.build_dataset(both, home / "both", size=32)
    prep.open(home / "both").select(home / "firsts", captions_where='"right" = 1', view=True)
    assert [one["recall@1"] > 0.6 for one in compare(home, "both", "firsts").selections] == [False, True]


def test_a_batch_holds_each_class_once_when_asked(home):
    [found] = compare(home, "right", distinct="caption", steps=100).selections
    assert found["recall@1"] > 0.9


def test_large_selections_are_thinned_alike_and_need_no_stored_vectors(home):
    prep.build_dataset([row(number) for number in range(200, 320)], home / "large", size=32)
    [found] = compare(home, "large", samples=40).selections
    assert (25 < found["samples"] < 55, found["recall@1"] > 0.9) == (True, True)
    assert not (home / "large/annotations").exists()


@pytest.mark.parametrize(
    ("names", "flags", "named"),
    [
        (["test"], {}, "nothing of .*test is left"),
        (["all"], {"weights": ["1", "2"]}, "2 times for 1"),
        (["all"], {"weights": "-1"}, "must be 0 or more"),
        (["all"], {"sweep": "width"}, "fewer than two different"),
        (["all"], {"sweeps": "x"}, "did you mean 'sweep'"),
    ],
)
def test_wrong_usage_is_named(home, names, flags, named):
    with pytest.raises(prep.UsageError, match=named):
        compare(home, *names, **flags)


def test_any_sample_with_a_text_is_right_for_it():
    frames = np.array([[1.0, 0], [0.9, 0.1], [0.4, 0.6], [0, 1]])
    texts = np.array([[1.0, 0], [0, 1], [0.8, 0.1]])
    found = hits(frames, texts, Pairs(None, np.array([0, 1, 2, 3, 5]), np.array([0, 0, 0, 1, 2]), None))
    assert (found.of_frames.tolist(), found.of_captions.tolist()) == ([1, 1, 0, 1], [1, 1, 1, 1, 0])


def test_the_gradient_is_that_of_clip_s_loss():
    frames, texts = torch.nn.functional.normalize(torch.randn(2, 7, 5, dtype=torch.float64), dim=-1).unbind()
    logits, right = frames.requires_grad_() @ texts.requires_grad_().T / 0.1, torch.arange(7)
    sum(torch.nn.functional.cross_entropy(one, right) for one in (logits, logits.T)).backward()
    ours = gradients(frames.detach().numpy(), texts.detach().numpy())
    np.testing.assert_allclose(ours, [frames.grad, texts.grad], atol=1e-9)


def test_intervals_cover_the_truth_and_equal_selections_are_within_noise():
    draw, covered, alike = np.random.default_rng(0), 0, 0
    test = Pairs(None, np.arange(0, 601, 3), np.arange(600), None)

    def runs(ease):
        chance = ease + draw.normal(0, 0.02, (3, 1))
        return Runs(
            1.0 * (draw.random((3, 200)) < chance), 1.0 * (draw.random((3, 600)) < chance.repeat(3, 1))
        )

    for _ in range(300):
        one, other = runs(ease := draw.uniform(0.1, 0.7, 200)), runs(ease)
        low, high = recall(one, test)["interval"]
        covered += low < 0.4 < high and high - low < 0.3
        alike += difference(one, other, test)["verdict"] == "within noise"
    assert min(covered, alike) >= 0.93 * 300

import math

import numpy as np
import pytest
import sacrebleu

import unmask
from unmask.evaluation import diffuseq
from unmask.evaluation.diversity import diversity, training_overlap
from unmask.evaluation.judge import frontier_area, mauve
from unmask.evaluation.overlap_scores import Measured


def scores(outputs, references, sources=None):
    rows = [{"source": source, "references": row} for source, row in zip(sources or "x" * 99, references, strict=False)]
    return unmask.evaluate(rows, outputs=outputs)


def test_bleu_and_chrf_are_sacrebleus_with_any_number_of_references():
    outputs = ["The cat sat on the mat today.", "A dog ran in the big park."]
    references = [["the cat sat on the mat.", "The cat sat on a rug today."], ["A dog ran in the park."]]
    streams = [[references[0][0], references[1][0]], [references[0][1], None]]
    figures = scores(outputs, references, sources=["the cat sat on the mat.", "A dog ran in the park."])
    assert figures["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, streams).score)
    assert figures["bleu_lowercase"] == pytest.approx(sacrebleu.corpus_bleu(outputs, streams, lowercase=True).score)
    assert figures["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, streams).score)
    assert figures["copy_bleu"] == pytest.approx(100)
    assert figures["signatures"]["bleu_lowercase"].startswith("nrefs:var|case:lc|eff:no|tok:13a")


def test_rouge_and_exact_take_the_best_reference():
    figures = scores(["a b c d", "x y"], [["q", "a c d e f g"], ["z", "x y"]])
    assert figures["rouge_l"] == pytest.approx(100 * (2 * 3 / (4 + 6) + 1) / 2)
    assert figures["exact"] == 50


@pytest.mark.parametrize(
    ("output", "reference", "tokenizer"),
    [("我今天很喜欢这只猫", "我今天很喜欢这只狗", "zh"), ("わたしはねこがすき", "わたしはねこがすし", "char")],
)
def test_scripts_without_spaces(output, reference, tokenizer):
    figures = scores([output], [[reference]])
    assert figures["bleu"] == pytest.approx(100 * (8 / 9 * 7 / 8 * 6 / 7 * 5 / 6) ** 0.25)
    assert figures["rouge_l"] == pytest.approx(100 * 8 / 9)
    assert f"tok:{tokenizer}" in figures["signatures"]["bleu"]


def test_rouge_keeps_other_alphabets():
    assert scores(["кот спит дома"], [["кот ест дома"]])["rouge_l"] == pytest.approx(200 / 3)


def test_the_interval_of_a_proportion():
    assert Measured.mean([1, 0] * 200).interval == pytest.approx([50 - 1.96 * 2.5, 50 + 1.96 * 2.5], abs=0.7)


def test_diffuseq_scores():
    assert diffuseq.as_decoded("What's a café-bar ?") == ["what's", "a", "cafe", "-", "bar?"]
    # Three of four words and one of three pairs match. The two empty orders get ln(4)/(5·2^k) in place of 0.
    wanted = (3 / 4 * 1 / 3 * (math.log(4) / 10 / 2) * (math.log(4) / 20 / 1)) ** 0.25
    assert diffuseq.quality(["a b x d"], ["a b c d"]) == pytest.approx(
        {"diffuseq_bleu": wanted, "diffuseq_rouge_l": 0.75, "diffuseq_dist_1": 1}
    )
    assert diffuseq.diversity([["a b c d e", "a b c d e"]]) == {"diffuseq_self_bleu": 1, "diffuseq_div_4": 0.5}


def test_self_bleu_is_each_text_against_the_others():
    texts = ["a b c d e f", "a b c d a b", "x b c d e y", "a b a b a b"]
    each = [sacrebleu.sentence_bleu(text, [other for other in texts if other != text]).score for text in texts]
    assert diversity(texts)["self_bleu"] == pytest.approx(np.mean(each))


def test_loops_show_in_entropy_and_repetition():
    figures = diversity(["a b a b a b"])
    assert (figures["entropy"], figures["repetition"], figures["distinct_2"]) == pytest.approx((math.log(2), 50, 40))


def test_overlap_with_the_training_text():
    [figures] = training_overlap([["A b c d e f g h i", "q r"]], ["z a b c d e f g h", "Q r"])
    assert figures == {"train_copies": 50, "train_overlap": 50}


def test_mauve():
    same = np.array([0.5, 0.5])
    assert frontier_area(same, same) == pytest.approx(1)
    # With no overlap the curve is ((1 - w)^5, w^5), whose area is 5·B(6, 5).
    assert frontier_area(np.array([1.0, 0]), np.array([0, 1.0])) == pytest.approx(1 / 252, rel=0.01)
    one, two = np.random.default_rng(0).normal(size=(2, 100, 8))
    assert mauve(one, two) > 80
    assert mauve(one, two + 4) < 10
    assert mauve(one[:5], two) is None

"""The sentence-level scores of DiffuSeq (Gong et al. 2023), from 0 to 1 as in its tables.

They are means over sentences, against one reference, so they cannot be compared with corpus BLEU.
"""

import re
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from tokenizers import normalizers, pre_tokenizers

from unmask.evaluation.overlap_scores import rouges
from unmask.text.overlap import Grams, ngrams

# Its texts went through uncased BERT's tokenizer, whose decoder closes up these gaps and no others.
GAP = re.compile(r" (?=[.?!,])| (?=' )|(?<= ') ")
NORMALIZER, SPLITTER = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()


def as_decoded(text: str) -> list[str]:
    return GAP.sub("", " ".join(word for word, _ in SPLITTER.pre_tokenize_str(NORMALIZER.normalize_str(text)))).split()


def _sentence_bleu(output: list[str], reference: list[str]) -> float:
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    return float(sentence_bleu([reference], output, smoothing_function=SmoothingFunction().method4))


def quality(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    written, wanted = list(map(as_decoded, outputs)), list(map(as_decoded, references))
    rouge = rouges([" ".join(row) for row in written], [[" ".join(row)] for row in wanted])["rouge_l"]
    return {
        "diffuseq_bleu": fmean(map(_sentence_bleu, written, wanted)),
        "diffuseq_rouge_l": rouge.value / 100,
        "diffuseq_dist_1": fmean(len(set(row)) / max(1, len(row)) for row in written),
    }


def diversity(samples: Sequence[Sequence[str]]) -> dict[str, float]:
    """Of two or more samples for each source."""
    groups = [list(map(as_decoded, group)) for group in samples]
    pooled = [sum((ngrams(row, 4) for row in group), Grams()) for group in groups]
    return {
        "diffuseq_self_bleu": fmean(
            fmean(_sentence_bleu(*pair) for pair in combinations(group, 2)) for group in groups
        ),
        "diffuseq_div_4": fmean(len(grams) / max(1, grams.total()) for grams in pooled),
    }

"""What each cluster is about: its size, its keywords and a few of its documents."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

_DOCUMENTS_READ = 2000
_CHARACTERS_READ = 4000
_WORDS = 10
_SAMPLES = 3
_SAMPLE_CHARACTERS = 300
# Japanese and Chinese have no spaces, so short runs of katakana or of kanji stand in for words.
_WORD = re.compile(r"[\u30a1-\u30fc]{3,12}|[\u4e00-\u9fff]{2,4}|[^\W\d_\u3040-\u9fff]{3,20}")


def describe(files: Mapping[str, Path], documents: Mapping[str, int]) -> dict[str, dict[str, Any]]:
    texts = {name: _spread_sample(path, documents[name]) for name, path in files.items()}
    words = keywords(texts)
    return {
        name: {
            "path": path.name,
            "documents": documents[name],
            "bytes": path.stat().st_size,
            "words": words[name],
            "samples": [
                text[:_SAMPLE_CHARACTERS]
                for text in texts[name][:: max(1, len(texts[name]) // _SAMPLES)][:_SAMPLES]
            ],
        }
        for name, path in files.items()
    }


def keywords(texts: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The words that many of a cluster's documents hold, and few of the others'."""
    holders = {
        name: Counter(word for text in own for word in set(_WORD.findall(text.lower())))
        for name, own in texts.items()
    }
    everywhere = sum(holders.values(), Counter[str]())
    total = sum(map(len, texts.values()))
    words = {}
    for name, counts in holders.items():
        inside, outside = len(texts[name]), total - len(texts[name])
        weights = {
            word: count * math.log(count / inside * (outside + 2) / (everywhere[word] - count + 1))
            for word, count in counts.items()
        }
        ranked = sorted(weights.items(), key=lambda item: (-item[1], item[0]))
        words[name] = [word for word, weight in ranked[:_WORDS] if weight > 0]
    return words


def _spread_sample(path: Path, documents: int) -> list[str]:
    with path.open("rb") as file:
        lines = islice(file, 0, None, max(1, math.ceil(documents / _DOCUMENTS_READ)))
        return [json.loads(line)["text"].strip()[:_CHARACTERS_READ] for line in lines]

"""Which objects a text names. For labels and scores only: nothing that runs inside generate imports this."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pluralizer import Pluralizer

from hf_halluguard.data.records import FilePath, read_text
from hf_halluguard.errors import HalluGuardError

# A hyphenated compound is one word, so "dog-shaped" names no dog. Punctuation separates the words of a phrase.
_TOKEN = re.compile(r"\w+(?:-\w+)*|[^\w\s]")
_COCO_WORDS = Path(__file__).with_name("coco_words.txt")
_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "animal", "cub")
# CHAIR's readings of phrases whose words would mislead one by one: phrase -> the word it counts as.
_CHAIR_PHRASES = {
    "train track": None,
    "home plate": None,
    "bow tie": "tie",
    "toilet seat": "toilet",
    "passenger jet": "jet",
    "passenger train": "train",
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS},
}


@dataclass(frozen=True)
class Mention:
    category: str
    start: int  # characters
    end: int


class Vocabulary:
    """Words and phrases, in the singular and the plural, and the category that each names."""

    def __init__(self, categories: Mapping[str, str | None]) -> None:
        plural = Pluralizer().plural  # of the closed vocabulary, since singularising a caption turns "bus" into "bu"
        forms = {form: category for word, category in categories.items() for form in (f"{word}s", plural(word))}
        self.categories = {tuple(form.split()): category for form, category in (forms | dict(categories)).items()}
        self._longest = max(map(len, self.categories))

    @classmethod
    def coco(cls, synonyms: FilePath | None = None) -> Vocabulary:
        """From a file with a category and its synonyms on each line; by default, ours."""
        categories: dict[str, str | None] = {}
        for line in read_text(synonyms or _COCO_WORDS).lower().splitlines():
            words = [" ".join(word.strip(' "').split()) for word in re.split(r"[,;\t]", line) if word.strip(' "')]
            categories |= dict.fromkeys(words, words[0] if words else None)
        if not categories:
            raise HalluGuardError(f"{synonyms} lists no words.")
        return cls(categories | {phrase: categories.get(word or "") for phrase, word in _CHAIR_PHRASES.items()})

    def category(self, name: str) -> str | None:
        return self.categories.get(tuple(name.lower().split()))

    def mentions(self, text: str) -> list[Mention]:
        tokens = list(_TOKEN.finditer(text))
        words, found, place = [token[0].lower() for token in tokens], [], 0
        while place < len(words):
            phrases = (tuple(words[place : place + size]) for size in range(self._longest, 0, -1))
            phrase = next((phrase for phrase in phrases if phrase in self.categories), ("",))
            if category := self.categories.get(phrase):
                found.append(Mention(category, tokens[place].start(), tokens[place + len(phrase) - 1].end()))
            place += len(phrase)
        if any(mention.category == "toilet" for mention in found):  # then a seat is the toilet's, as in CHAIR
            found = [mention for mention in found if text[mention.start : mention.end].lower() not in ("seat", "seats")]
        return found

    def objects(self, texts: Iterable[str]) -> set[str]:
        return {mention.category for text in texts for mention in self.mentions(text)}

    def first_mentions(self, text: str) -> list[Mention]:
        return sorted({each.category: each for each in reversed(self.mentions(text))}.values(), key=lambda m: m.start)

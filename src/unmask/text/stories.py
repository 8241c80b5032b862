"""The built-in corpus: short stories whose words must agree across sentences, and a checker for them."""

import random
import re
from collections import ChainMap
from itertools import product

PEOPLE = {"she": "Mia Nora Ruth Zoe Ivy Clara", "he": "Tom Omar Leo Hugo Sam Felix"}
PRONOUNS = {"she": ("she", "She", "her"), "he": ("he", "He", "his")}
ANIMALS = {
    "dog": "barked",
    "cat": "purred",
    "duck": "quacked",
    "horse": "neighed",
    "goat": "bleated",
    "frog": "croaked",
}
FOODS = {
    "dog": "a bone",
    "cat": "some fish",
    "duck": "some bread",
    "horse": "a carrot",
    "goat": "some hay",
    "frog": "a fly",
}
WEATHER = {"rainy": "umbrella", "cold": "scarf", "sunny": "hat", "dark": "lantern"}
CHOICES = {
    "place": "park market river forest harbour garden",
    "time": "morning evening day",
    "colour": "brown white grey black",
    "toy": "kite ball book drum",
    "mood": "happy proud tired calm",
}
# A story takes one sentence from each list of one plot.
PLOTS = [
    [
        ["One {weather} {time}, {name} took {their} {gear} to the {place}.", "{name} walked to the {place}."],
        ["{They} met a {colour} {animal} that {sound}.", "A {colour} {animal} {sound} at the gate."],
        ["{They} gave the {animal} {food}.", "The {animal} was hungry, so {they} gave it {food}."],
        ["{name} went home {mood}.", "Then {they} left the {place}."],
    ],
    [
        ["{name} lost {their} {toy} at the {place}.", "One {time}, {name} could not find {their} {toy}."],
        ["It was {weather}, so {they} fetched {their} {gear}.", "{They} looked everywhere."],
        ["At last a {animal} {sound} beside the {toy}.", "The {toy} was under a {colour} tree."],
        ["{name} was {mood}.", "{They} carried the {toy} home."],
    ],
]
# The slots of one group are chosen together, from one of its rows.
GROUPS: list[list[dict[str, str]]] = [
    [
        dict(zip(("name", "they", "They", "their"), (name, *PRONOUNS[person]), strict=True))
        for person, names in PEOPLE.items()
        for name in names.split()
    ],
    [{"animal": animal, "sound": sound, "food": FOODS[animal]} for animal, sound in ANIMALS.items()],
    [{"weather": weather, "gear": gear} for weather, gear in WEATHER.items()],
    *([{slot: word} for word in words.split()] for slot, words in CHOICES.items()),
]
TEMPLATES = [" ".join(sentences) for plot in PLOTS for sentences in product(*plot)]


def stories(count: int, seed: int = 0) -> list[str]:
    rng = random.Random(seed)
    return [rng.choice(TEMPLATES).format_map(ChainMap(*map(rng.choice, GROUPS))) for _ in range(count)]


def is_valid(story: str) -> bool:
    """Whether `stories` could have written this: a known plot, in which every name, pronoun and noun agrees."""
    return any(_agrees(story, template) for template in TEMPLATES)


def _agrees(story: str, template: str) -> bool:
    slots = re.findall(r"\{(\w+)\}", template)
    match = re.fullmatch(re.sub(r"\{\w+\}", r"(a \\w+|some \\w+|\\w+)", template.replace(".", r"\.")), story)
    if not match:
        return False
    found = list(zip(slots, match.groups(), strict=True))
    return all(any(all(row.get(slot, word) == word for slot, word in found) for row in group) for group in GROUPS)

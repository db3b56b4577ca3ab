"""The words of generated tasks. None is a part of another, since replies are scored by substring."""

import random
import string
from collections.abc import Callable

ADJECTIVES = """
amber ancient angry bitter blunt bold brave breezy bright brisk broken bronze busy calm careful cheerful
chilly clever cloudy clumsy cosmic crimson crisp crooked curly damp daring distant dizzy drowsy dusty eager
early elegant empty faint famous fancy fierce flat fluffy foggy fragile frozen fuzzy gentle giant glossy
golden graceful greedy grumpy happy hasty heavy hollow honest humble hungry idle jagged jolly keen lazy
lively lonely loyal lucky marble mellow merry mighty misty modest muddy narrow nervous nimble noble
noisy oval pale patient plump polite proud purple quick quiet rapid rough rusty salty scarlet shallow sharp
shiny silent silver simple sleepy slender smooth snowy sober solid sour spicy steady steep sticky stormy
sturdy sunny sweet swift tall tame tender thick thirsty tidy timid tiny ugly velvet violet vivid warm weary
wicked wild windy wise witty wooden woolly young zealous
""".split()  # noqa: SIM905 (a list would take a line for each)
NOUNS = """
acorn airport almond anchor ankle antler anvil apple apron attic avenue bacon badge bagel bakery balloon
bamboo banana banjo barn barrel basket beach beaver beetle bench berry bicycle biscuit bishop blanket blossom
bonnet bottle boulder bracelet branch bread brick bridge broom bubble bucket buffalo butter button cabbage
cabin cactus camel camera canal candle cannon canoe canyon captain carpet carrot castle cavern ceiling cellar
chair chalk chapel cheese cherry chimney circus cliff clock clover coast cobra coconut coffee collar comet
compass cookie copper coral cottage cotton cousin cradle crane crater crayon cricket crystal curtain cushion
dagger daisy dancer desert diamond dolphin donkey dragon drawer drum eagle elbow elephant envelope fabric
factory falcon farmer feather fence ferry fiddle finger flag flame flute forest fossil fountain frog furnace
galaxy garage garlic gazelle ginger giraffe glacier glove goat goose granite grape gravel guitar hammer
hamster harbour harvest hedge helmet heron hippo honey horizon hornet horse hotel igloo insect ivory jacket
jaguar jelly jewel journal judge jungle kangaroo kayak kettle kitchen kitten knight koala ladder lagoon lamp
lantern lawyer leather lemon leopard lettuce library lizard lobster locket magnet mammal mango mansion maple
meadow medal melon mermaid mirror mitten monsoon moose mosaic mountain muffin museum mushroom mustard napkin
nectar needle nephew nickel noodle nurse oasis ocean octopus olive onion orchard orchid ostrich otter oyster
paddle palace pancake panda panther parcel parrot pasta peach peanut pebble pelican pencil penguin pepper
piano pickle pigeon pillow pilot pirate pizza planet pocket pond potato prairie pretzel puddle pumpkin puppet
puzzle pyramid quarry queen quilt rabbit raccoon radio radish raisin raven ribbon robot rocket saddle sailor
salad salmon sandal sausage scarf scooter shadow shark shelf shovel shrimp skunk sofa soldier sparrow spider
spinach sponge spoon squirrel stadium statue stove sugar summit swamp sweater sword tailor tavern teapot
temple theatre thimble thunder ticket tiger timber toast tomato torch tower tractor trophy trumpet tulip
tunnel turkey turnip turtle umbrella uncle unicorn valley vanilla village vinegar violin volcano vulture
waffle wagon wallet walnut walrus weasel whale wheat whistle willow wizard wolf yacht yogurt zebra zipper
""".split()  # noqa: SIM905
_SYLLABLES = [consonant + vowel for consonant in "bdfghjklmnprstvwyz" for vowel in "aeiou"]


def word_pair(rng: random.Random) -> str:
    return f"{rng.choice(ADJECTIVES)}-{rng.choice(NOUNS)}"


def shuffled_words(rng: random.Random, least: int) -> list[str]:
    """Returns all the words above, with invented ones of three syllables to make up about `least`."""
    words, size = ADJECTIVES + NOUNS, len(_SYLLABLES)
    codes = rng.sample(range(size**3), max(least - len(words), 0))
    invented = ("".join(_SYLLABLES[code // size**place % size] for place in range(3)) for code in codes)
    words = list(dict.fromkeys([*words, *invented]))
    rng.shuffle(words)
    return words


def letters(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=count))


def distinct(draw: Callable[[], str], count: int) -> list[str]:
    """Draws until it has `count` different words, and returns them in the order of their drawing."""
    drawn: dict[str, None] = {}
    while len(drawn) < count:
        drawn[draw()] = None
    return list(drawn)

"""An encoder-decoder Transformer that turns "the third of march 1987" into "1987-03-03"."""

import datetime
import random

import numpy as np

import kerasish
from kerasish import layers

ORDINALS = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth
    fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"""
DAYS = ORDINALS.split()
DAYS += [f"twenty-{day}" for day in DAYS[:9]] + ["thirtieth", "thirty-first"]
FORMS = [
    "the {day} of {month} {year}",
    "{month} the {day}, {year}",
    "{weekday}, {number} {month} {year}",
    "{month:.3} {number}, {year}",
    "in {year}, on {month} {number}",
]
# Id 0 is padding, and "^" starts an answer.
ALPHABET = "_^0123456789-, abcdefghijklmnopqrstuvwxyz"


def in_words(date):
    words = {"weekday": f"{date:%A}", "day": DAYS[date.day - 1], "month": f"{date:%B}"}
    return random.choice(FORMS).format(number=date.day, year=date.year, **words).lower()


def encode(texts):
    return kerasish.utils.pad_sequences([list(map(ALPHABET.index, text)) for text in texts], padding="post")


def build(width, depth):
    source, answer = (kerasish.Input((None,), dtype="int32") for _ in range(2))

    def embed(ids):  # The mask that starts here keeps all attention away from the padding.
        start = kerasish.initializers.RandomNormal(0, 1)
        x = layers.Embedding(len(ALPHABET), width, start, mask_zero=True)(ids)
        return layers.AddPositionEncoding(max_wavelength=100)(x)

    context, x = embed(source), embed(answer)
    for _ in range(depth):
        context = layers.TransformerBlock(4, 2 * width)(context)
    context = layers.LayerNormalization()(context)
    for _ in range(depth):
        x = layers.TransformerBlock(4, 2 * width, causal=True)(x, context)
    return kerasish.Model(
        [source, answer], layers.Dense(len(ALPHABET), "softmax")(layers.LayerNormalization()(x))
    )


def translate(model, texts):
    """Write the answers one character at a time, each from the characters before it."""
    source, answer = encode(texts), encode("^" * len(texts))
    for _ in "yyyy-mm-dd":
        answer = np.column_stack([answer, model.predict([source, answer], verbose=0)[:, -1].argmax(-1)])
    return ["".join(ALPHABET[index] for index in row[1:]) for row in answer]


def main(rows=20_000, epochs=4, width=64, depth=2, held_out=500):
    kerasish.utils.set_random_seed(0)
    # No date occurs twice, so the held-out ones are new in any wording.
    first, last = datetime.date(1900, 1, 1).toordinal(), datetime.date(2100, 1, 1).toordinal()
    dates = list(map(datetime.date.fromordinal, random.sample(range(first, last), rows + held_out)))
    texts, answers = list(map(in_words, dates)), list(map(str, dates))

    model, target = build(width, depth), encode(f"^{answer}" for answer in answers[:rows])
    rate = kerasish.optimizers.schedules.CosineDecay(4e-3, epochs * rows // 32)
    model.compile(kerasish.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit([encode(texts[:rows]), target[:, :-1]], target[:, 1:], epochs=epochs)

    guesses = translate(model, texts[rows:])
    for text, guess in zip(texts[rows : rows + 8], guesses, strict=False):
        print(f"{text:>40} -> {guess}")
    right = np.array(list(map(list, guesses))) == np.array(list(map(list, answers[rows:])))
    print(
        f"Right on {held_out} new dates: {right.all(1).mean():.1%} of dates, {right.mean():.1%} of characters"
    )
    return right


if __name__ == "__main__":
    main()

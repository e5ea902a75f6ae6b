"""Train a small GPT on the characters of a text file, and let it write.

    python examples/character_gpt.py shakespeare.txt

The sizes and steps are those that nanoGPT gives for a CPU, for which it publishes a validation loss of 1.88 on
Tiny Shakespeare. The peak learning rate is three times its own.
"""

import argparse
from pathlib import Path

import numpy as np

import kerasish
from kerasish import losses, optimizers


def windows(ids, starts, context):
    """Return the characters from each start on, and the character after each of those."""
    rows = ids[starts[:, None] + np.arange(context + 1)]
    return rows[:, :-1], rows[:, 1:]


def main(path, steps=2000, layers=4, heads=4, width=128, context=64, batch_size=12, written=400):
    kerasish.utils.set_random_seed(0)
    alphabet, ids = np.unique(list(Path(path).read_text(encoding="utf-8")), return_inverse=True)
    train, held_out = np.split(ids, [len(ids) * 9 // 10])
    if len(held_out) <= context:
        raise SystemExit(f"{path} has {len(ids)} characters, but it needs more than {10 * context}.")

    model = kerasish.applications.GPT2(
        len(alphabet), context, layers, heads, width, dropout=0, activation="gelu", use_bias=False
    )
    warmup = steps // 20
    rate = optimizers.schedules.CosineDecay(0.0, steps - warmup, 0.1, warmup_target=3e-3, warmup_steps=warmup)
    optimizer = optimizers.AdamW(rate, weight_decay=0.1, beta_2=0.99, epsilon=1e-8, global_clipnorm=1.0)
    optimizer.exclude_from_weight_decay(var_names=["gamma"])
    model.compile(optimizer, losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(
        *windows(train, np.random.randint(len(train) - context, size=steps * batch_size), context), batch_size
    )

    loss = model.evaluate(
        *windows(held_out, np.arange(0, len(held_out) - context, context), context), verbose=0
    )
    text = "".join(alphabet[model.generate(held_out[:8], written, temperature=0.8, top_p=0.95)])
    print(f"{text}\n\nValidation loss on the last tenth of the file: {loss:.3f}")
    return loss, text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", help="a text file in UTF-8")
    parser.add_argument("--steps", type=int, default=2000)
    main(**vars(parser.parse_args()))

"""The numbering of words that the IMDB and Reuters sets share."""

import numpy as np

from kerasish.datasets import arrays


def encode(
    pairs: list[arrays.Pair],
    num_words: int | None,
    skip_top: int,
    maxlen: int | None,
    start_char: int | None,
    oov_char: int | None,
    index_from: int,
) -> list[arrays.Pair]:
    """Turn texts of word ranks into texts of word numbers, as `imdb.load_data` describes."""
    start = [] if start_char is None else [start_char]
    if maxlen:
        short = [np.array([len(start) + len(text) < maxlen for text in texts]) for texts, _ in pairs]
        if not all(keep.any() for keep in short):
            raise ValueError(
                f"No text is shorter than `maxlen={maxlen}`. Raise it, or cut with `pad_sequences`."
            )
        pairs = [(texts[keep], labels[keep]) for (texts, labels), keep in zip(pairs, short, strict=True)]
    limit = num_words or index_from + max(max(text, default=0) for texts, _ in pairs for text in texts)

    def numbered(text: list[int]) -> list[int]:
        numbers = start + [rank + index_from for rank in text]
        if oov_char is None:
            return [number for number in numbers if skip_top <= number < limit]
        return [number if skip_top <= number < limit else oov_char for number in numbers]

    return [(np.fromiter(map(numbered, texts), object, len(texts)), labels) for texts, labels in pairs]

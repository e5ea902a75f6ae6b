"""Datasets of image and text files that lie in a folder for each class."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import torch

from kerasish import config, processes
from kerasish.core import arguments
from kerasish.core.files import PathLike
from kerasish.core.tree import Tree
from kerasish.data.images import COLOR_MODES, INTERPOLATIONS, ImageReader, image_files
from kerasish.data.py_dataset import RowDataset
from kerasish.data.source import pass_seed
from kerasish.data.splits import Listed, held_out

Labels: TypeAlias = str | Sequence[Any] | np.ndarray | None
_MOST_CHARACTERS_KEPT = 1 << 27


class FileDataset(RowDataset, Listed):
    """Batches of files, which are read when they are asked for.

    Attributes:
        file_paths: The files, in the order of iteration and of `predict`.
        class_names: The name of each class, in the order of the labels, or None without labels.
    """

    folders_are_classes = False

    def __init__(
        self,
        file_paths: list[str],
        labels: np.ndarray | None,
        label_mode: str | None,
        class_names: list[str] | None,
        read: Callable[[str], np.ndarray | str],
        batch_size: int | None,
        shuffle: bool,
    ) -> None:
        # Decoding an image releases the interpreter lock, so threads help there.
        workers = min(4, os.cpu_count() or 1) if isinstance(read, ImageReader) else 1
        super().__init__(np.arange(len(file_paths)), batch_size, shuffle, workers)
        self.file_paths = file_paths
        self.labels = labels
        self.label_mode = label_mode
        self.class_names = class_names
        self.read = read

    def _unshuffled(self) -> np.ndarray:
        return np.array(sorted(self.order, key=self.file_paths.__getitem__))

    def in_order(self) -> Self:
        if self.shuffle:
            raise ValueError("A stateful layer needs its rows in order. Make the dataset with shuffle=False.")
        return self

    def sample_keys(self) -> set[Any]:
        return set(map(os.path.abspath, self.file_paths))

    def named_classes(self) -> list[str] | None:
        return self.class_names if self.folders_are_classes else None

    def used_labels(self) -> set[int]:
        return set(np.asarray(self.labels).tolist())

    def relabelled(self, names: list[str], numbers: np.ndarray) -> Self:
        twin = copy.copy(self)
        twin.class_names, twin.labels = names, numbers[self.labels]
        return twin

    def load(self, rows: np.ndarray) -> Tree:
        items = [self.read(self.file_paths[row]) for row in rows]
        x = np.array(items, object) if isinstance(items[0], str) else torch.from_numpy(np.array(items))
        if self.labels is None:
            return x
        y = torch.from_numpy(self.labels[rows])
        if self.label_mode == "categorical":
            return x, torch.nn.functional.one_hot(y.long(), len(self.class_names or ())).float()
        return x, y.float()[:, None] if self.label_mode == "binary" else y


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def find_files(folder: str, follow_links: bool) -> list[str]:
    """Return the visible files under a folder, in alphabetical order."""

    def fail(error: OSError) -> None:
        raise error  # Otherwise a folder that cannot be read would pass for an empty one.

    found = []
    for root, folders, names in os.walk(folder, onerror=fail, followlinks=follow_links):
        folders[:] = filter(_is_visible, folders)
        found += [(root, name) for name in names if _is_visible(name)]
    return [os.path.join(root, name) for root, name in sorted(found)]


def files_by_class(
    directory: str, classes: Sequence[str] | None, follow_links: bool, argument: str
) -> dict[str, list[str]]:
    """Return the files in each class's folder. A class that is asked for need not have one."""
    folders = sorted(filter(_is_visible, (entry.name for entry in os.scandir(directory) if entry.is_dir())))
    paths = {name: os.path.join(directory, name) for name in (folders if classes is None else classes)}
    if classes is not None and len(paths) < len(classes):
        raise ValueError(f"`{argument}` must be different, but got {list(classes)}.")
    absent = [name for name, path in paths.items() if not os.path.isdir(path)]
    if absent and (unused := [name for name in folders if name not in paths]):
        raise ValueError(
            f"`{argument}` names {absent}, which have no folder in {directory}, and leaves out its folders "
            f"{unused}. Check the spelling; if it is right, make empty folders for the missing classes."
        )
    return {name: [] if name in absent else find_files(path, follow_links) for name, path in paths.items()}


def _list_files(
    directory: str,
    choose: Callable[[list[str]], list[str]],
    labels: Labels,
    class_names: Sequence[str] | None,
    follow_links: bool,
) -> tuple[list[str], np.ndarray | None, list[str] | None]:
    """Return the files in alphabetical order, their labels, and the names of the classes."""
    if isinstance(labels, str):
        arguments.one_of("labels", labels, ["inferred"])
        classes = files_by_class(directory, class_names, follow_links, "class_names")
        groups = list(map(choose, classes.values()))
        numbers = np.array([number for number, group in enumerate(groups) for _ in group], np.int32)
        return [path for group in groups for path in group], numbers, list(classes)
    if class_names is not None:
        raise ValueError("`class_names` picks and orders folders, so it needs labels='inferred'.")
    paths = choose(find_files(directory, follow_links))
    if labels is None:
        return paths, None, None
    given = np.asarray(labels)
    if given.dtype.kind not in "biuf" or given.shape[:1] != (len(paths),):
        raise ValueError(
            f"`labels` must be 'inferred', None, or a number for each of the {len(paths)} files in "
            f"{directory} in alphabetical order, but has shape {given.shape} and dtype {given.dtype}."
        )
    return paths, given, [str(label) for label in np.unique(given)]


def _check_label_mode(label_mode: str | None, labels: np.ndarray, class_names: list[str]) -> None:
    if label_mode == "binary" and len(class_names) != 2:
        raise ValueError(
            f"label_mode='binary' needs exactly two classes, but there are {class_names}. Name the two in "
            "`class_names`, also if one has no folder."
        )
    if label_mode != "int" and not np.isin(labels, range(len(class_names))).all():
        raise ValueError(
            f"label_mode={label_mode!r} needs labels from 0 to {len(class_names) - 1}, "
            f"but they are {class_names}."
        )


class _TextReader:
    """Reads UTF-8 files, each cut to `max_length` characters."""

    def __init__(self, max_length: int | None) -> None:
        self._max_length = max_length
        self._kept: dict[str, str] = {}

    def check(self, paths: list[str]) -> None:
        """Read every file now, so that a faulty one stops no training. As many as fit are read only this once."""
        room = _MOST_CHARACTERS_KEPT
        for path in paths:
            text = self(path)
            if (room := room - len(text)) > 0:
                self._kept[path] = text

    def __call__(self, path: str) -> str:
        return self._kept[path] if path in self._kept else read_text(path, "utf-8", self._max_length)


def read_text(path: PathLike, encoding: str, max_length: int | None = None) -> str:
    """Return a file's text without a byte order mark, or say that it has another encoding."""
    try:
        with open(path, encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline="") as file:
            text = file.read(max_length)
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding.upper()} text ({error}). Convert it.") from error
    if "\0" in text[:4]:
        raise ValueError(
            f"{path} is not {encoding.upper()} text: it has the zero bytes of UTF-16. Convert it."
        )
    return text


def _text_files(paths: list[str]) -> list[str]:
    return [path for path in paths if path.lower().endswith(".txt")]


def _sides(
    count: int, labels: np.ndarray | None, fraction: float, shuffle: bool, seed: int | None
) -> dict[str, np.ndarray]:
    """Return the files of each subset. With a seed, `shuffle` changes only their order."""
    if not shuffle and seed is None:
        classes = labels[::-1] if fraction and labels is not None and labels.ndim == 1 else None
        is_held_out = held_out(classes, count, fraction)[::-1]
        return {"training": np.flatnonzero(~is_held_out), "validation": np.flatnonzero(is_held_out)}
    # The generator that Keras uses, so that a seed gives the same split in both.
    order = np.random.RandomState(pass_seed(seed)).permutation(count)
    sides = np.split(order, [count - int(fraction * count)])
    return dict(zip(("training", "validation"), sides if shuffle else map(np.sort, sides), strict=True))


def _open_directory(
    directory: PathLike,
    read: ImageReader | _TextReader,
    labels: Labels,
    label_mode: str | None,
    class_names: Sequence[str] | None,
    batch_size: int | None,
    shuffle: bool,
    seed: int | None,
    validation_split: float | None,
    subset: str | None,
    follow_links: bool,
    verbose: bool,
) -> Any:
    arguments.one_of("label_mode", label_mode, ("int", "categorical", "binary", None))
    arguments.one_of("subset", subset, ("training", "validation", "both", None))
    if bool(validation_split) != bool(subset):
        raise ValueError("`validation_split` and `subset` go together: pass both or neither.")
    fraction = arguments.number("validation_split", validation_split or 0, 0, 1, "[)")
    if shuffle and seed is None and subset in ("training", "validation"):
        raise ValueError(
            "Without a `seed`, two calls would shuffle differently and the training and validation files "
            "would overlap. Pass one `seed` to both, or use subset='both'."
        )
    directory = os.fspath(directory)
    kind, choose = ("image", image_files) if isinstance(read, ImageReader) else (".txt", _text_files)
    labels = labels if label_mode else None
    paths, numbers, names = _list_files(directory, choose, labels, class_names, follow_links)
    if not paths:
        raise ValueError(
            f"Found no {kind} files in {directory}. With labels='inferred' they must lie in "
            f"a folder for each class; otherwise pass labels=None."
        )
    if numbers is not None and names is not None:
        _check_label_mode(label_mode, numbers, names)
    if verbose:
        processes.say(f"Found {len(paths)} files{f' belonging to {len(names)} classes' if names else ''}.")
    sides = _sides(len(paths), numbers, fraction, shuffle, seed)

    def dataset(part: str, reshuffle: bool) -> FileDataset:
        rows = sides[part]
        if not len(rows):
            raise ValueError(f"`validation_split`={fraction:g} of {len(paths)} files leaves none for {part}.")
        if verbose and subset:
            processes.say(f"Using {len(rows)} files for {part}.")
        files, chosen = [paths[row] for row in rows], None if numbers is None else numbers[rows]
        if isinstance(read, _TextReader):
            read.check(files)
        made = FileDataset(files, chosen, label_mode, names, read, batch_size, reshuffle)
        made.subset, made.infers_classes = subset and part, class_names is None
        made.folders_are_classes = isinstance(labels, str)
        return made

    if subset == "both":
        return [dataset("training", shuffle), dataset("validation", False)]
    return dataset(subset or "training", shuffle)


def image_dataset_from_directory(
    directory: PathLike,
    labels: Labels = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    batch_size: int | None = 32,
    image_size: int | Sequence[int] = (256, 256),
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    follow_links: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    data_format: str | None = None,
    *,
    verbose: bool = True,
) -> Any:
    """Return a `FileDataset` of `(images, labels)`, or a list of two with `subset="both"`.

    Images are float32 from 0 to 255, turned upright by their EXIF tag. Integers of 16 or 32 bits are divided
    by 257, and floats stay as they are. Every file that pillow opens is read, apart from hidden files and
    folders. This needs the "images" extra.

    Args:
        directory: A folder that holds a folder of images for each class.
        labels: "inferred" from the folders, None, or one label for each file in alphabetical order.
        label_mode: "int", "categorical" (one-hot), "binary" (a column of 0.0 and 1.0) or None (no labels).
        class_names: The classes, in the order of their labels. By default all folders, alphabetically.
        color_mode: "grayscale", "rgb" or "rgba".
        batch_size: The images in a batch. With None, the items are single images.
        image_size: The (height, width) to resize to.
        shuffle: Whether the files come in random order, and in a new one for each epoch of `fit`.
        seed: The seed of the split and of the first order. With neither this nor `shuffle`, the last files
            of each class are set aside.
        validation_split: The fraction of the files that is set aside for validation.
        subset: "training", "validation" or "both".
        interpolation: "bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian" or
            "mitchellcubic".
        follow_links: Whether to enter linked folders within a class.
        crop_to_aspect_ratio: Keep the proportions by using the largest central part that has the new ones.
        pad_to_aspect_ratio: Keep the proportions by adding black margins.
        data_format: "channels_last" or "channels_first".
        verbose: Whether to print how many files were found.
    """
    arguments.import_extra("PIL.Image", "images")
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("Pass either `crop_to_aspect_ratio` or `pad_to_aspect_ratio`, not both.")
    height, width = arguments.integers("image_size", image_size, 2)
    read = ImageReader(
        height,
        width,
        arguments.one_of("color_mode", color_mode, COLOR_MODES),
        arguments.one_of("interpolation", interpolation.lower(), INTERPOLATIONS),
        crop_to_aspect_ratio,
        pad_to_aspect_ratio,
        config.resolve_data_format(data_format) == "channels_first",
    )
    selection = (batch_size, shuffle, seed, validation_split, subset, follow_links, verbose)
    return _open_directory(directory, read, labels, label_mode, class_names, *selection)


def text_dataset_from_directory(
    directory: PathLike,
    labels: Labels = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    batch_size: int | None = 32,
    max_length: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    follow_links: bool = False,
    *,
    verbose: bool = True,
) -> Any:
    """Return a `FileDataset` of `(texts, labels)` from UTF-8 .txt files, or two with `subset="both"`.

    Texts are NumPy arrays of Python strings, each cut to `max_length` characters. The other arguments are
    those of `image_dataset_from_directory`.
    """
    limit = None if max_length is None else arguments.integer("max_length", max_length)
    selection = (batch_size, shuffle, seed, validation_split, subset, follow_links, verbose)
    return _open_directory(directory, _TextReader(limit), labels, label_mode, class_names, *selection)

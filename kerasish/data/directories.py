"""Datasets of image and text files that lie in a folder for each class."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from kerasish import arguments, config, processes
from kerasish.data.images import COLOR_MODES, INTERPOLATIONS, ImageReader
from kerasish.data.py_dataset import RowDataset
from kerasish.data.source import pass_seed
from kerasish.files import PathLike
from kerasish.tree import Tree

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png")
_PICTURES = (*IMAGE_SUFFIXES, ".avif", ".heic", ".jfif", ".ppm", ".tif", ".tiff", ".webp")
Labels: TypeAlias = str | Sequence[Any] | np.ndarray | None


class FileDataset(RowDataset):
    """Batches of files, which are read when they are asked for.

    Attributes:
        file_paths: The files, in the order of iteration and of `predict`.
        class_names: The name of each class, in the order of the labels, or None without labels.
    """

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


def class_folders(directory: str) -> list[str]:
    """Return the names of the visible folders in a folder, in alphabetical order."""
    return sorted(entry.name for entry in os.scandir(directory) if entry.is_dir() and _is_visible(entry.name))


def find_files(folder: str, suffixes: tuple[str, ...], follow_links: bool) -> list[str]:
    """Return the visible files under a folder that have one of these suffixes, in alphabetical order."""

    def fail(error: OSError) -> None:
        raise error  # Otherwise a folder that cannot be read would pass for an empty one.

    found = []
    for root, folders, names in os.walk(folder, onerror=fail, followlinks=follow_links):
        folders[:] = filter(_is_visible, folders)
        found += [(root, name) for name in names if _is_visible(name)]
    paths = [os.path.join(root, name) for root, name in sorted(found)]
    others = [path for path in paths if not path.lower().endswith(suffixes)]
    if ".png" in suffixes and (unread := [path for path in others if path.lower().endswith(_PICTURES)]):
        warnings.warn(
            f"Only {', '.join(suffixes)} files are read, which leaves out {len(unread)} of the images in "
            f"{folder}, such as {os.path.basename(unread[0])}. Convert them to use them.",
            stacklevel=1,
        )
    return [path for path in paths if path.lower().endswith(suffixes)]


def _list_files(
    directory: str, find: Callable[[str], list[str]], labels: Labels, class_names: Sequence[str] | None
) -> tuple[list[str], np.ndarray | None, list[str] | None]:
    """Return the files in alphabetical order, their labels, and the names of the classes."""
    if isinstance(labels, str):
        arguments.one_of("labels", labels, ["inferred"])
        folders = sorted(entry.name for entry in os.scandir(directory) if entry.is_dir())
        names = class_folders(directory) if class_names is None else list(class_names)
        if not set(names) <= set(folders) or len(set(names)) < len(names):
            raise ValueError(f"`class_names` must be different folders among {folders}, but got {names}.")
        groups = [find(os.path.join(directory, name)) for name in names]
        numbers = np.array([number for number, group in enumerate(groups) for _ in group], np.int32)
        return [path for group in groups for path in group], numbers, names
    if class_names is not None:
        raise ValueError("`class_names` picks and orders folders, so it needs labels='inferred'.")
    paths = find(directory)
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
        raise ValueError(f"label_mode='binary' needs exactly two classes, but there are {class_names}.")
    if label_mode != "int" and not np.isin(labels, range(len(class_names))).all():
        raise ValueError(
            f"label_mode={label_mode!r} needs labels from 0 to {len(class_names) - 1}, "
            f"but they are {class_names}."
        )


def _open_directory(
    directory: PathLike,
    suffixes: tuple[str, ...],
    read: Callable[[str], np.ndarray | str],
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
    find = functools.partial(find_files, suffixes=suffixes, follow_links=follow_links)
    paths, numbers, names = _list_files(directory, find, labels if label_mode else None, class_names)
    if not paths:
        raise ValueError(
            f"Found no {', '.join(suffixes)} files in {directory}. With labels='inferred' they must lie in "
            f"a folder for each class; otherwise pass labels=None."
        )
    if numbers is not None and names is not None:
        _check_label_mode(label_mode, numbers, names)
    if verbose:
        processes.say(f"Found {len(paths)} files{f' belonging to {len(names)} classes' if names else ''}.")
    # The generator that Keras uses, so that a seed gives the same split in both.
    order = (
        np.random.RandomState(pass_seed(seed)).permutation(len(paths)) if shuffle else np.arange(len(paths))
    )
    cut = len(paths) - int(fraction * len(paths))
    if subset and not shuffle and numbers is not None and isinstance(labels, str) and len(set(numbers)) > 1:
        warnings.warn(
            "With shuffle=False the validation files are the last in alphabetical order, so they come from "
            "the last classes only, and overlap a training subset that was shuffled. Pass shuffle=True and "
            "a `seed`: `predict` still follows `file_paths`.",
            stacklevel=3,
        )

    def dataset(part: str, reshuffle: bool) -> FileDataset:
        rows = order[cut:] if part == "validation" else order[:cut]
        if not len(rows):
            raise ValueError(f"`validation_split`={fraction:g} of {len(paths)} files leaves none for {part}.")
        if verbose and subset:
            processes.say(f"Using {len(rows)} files for {part}.")
        chosen = None if numbers is None else numbers[rows]
        return FileDataset(
            [paths[row] for row in rows], chosen, label_mode, names, read, batch_size, reshuffle
        )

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

    Images are float32 from 0 to 255, turned upright by their EXIF tag. BMP, GIF, JPEG and PNG files are
    read; hidden files and folders are left out. This needs the "images" extra.

    Args:
        directory: A folder that holds a folder of images for each class.
        labels: "inferred" from the folders, None, or one label for each file in alphabetical order.
        label_mode: "int", "categorical" (one-hot), "binary" (a column of 0.0 and 1.0) or None (no labels).
        class_names: The folders to use, in the order of their labels. By default all, alphabetically.
        color_mode: "grayscale", "rgb" or "rgba".
        batch_size: The images in a batch. With None, the items are single images.
        image_size: The (height, width) to resize to.
        shuffle: Whether the files come in random order, and in a new one for each epoch of `fit`.
        seed: The seed of the first order, and so of the split.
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
    return _open_directory(directory, IMAGE_SUFFIXES, read, labels, label_mode, class_names, *selection)


def _read_text(path: str, max_length: int | None) -> str:
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            return file.read(max_length)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Convert or remove it.") from error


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
    read = functools.partial(_read_text, max_length=limit)
    selection = (batch_size, shuffle, seed, validation_split, subset, follow_links, verbose)
    return _open_directory(directory, (".txt",), read, labels, label_mode, class_names, *selection)

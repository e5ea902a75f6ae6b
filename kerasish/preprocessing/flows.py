"""The batches of an `ImageDataGenerator`: from arrays, from folders, and from files named in a frame."""

import collections
import contextlib
import copy
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from kerasish import processes
from kerasish.core import arguments, threads
from kerasish.core.files import PathLike
from kerasish.core.tensors import to_numpy
from kerasish.core.tree import Tree, as_list
from kerasish.data import PyDataset, directories
from kerasish.data.images import (
    COLOR_MODES,
    image_files,
    in_mode,
    is_wide,
    naming_the_file,
    open_upright,
    pixels_of,
)
from kerasish.data.labels import untrained_classes
from kerasish.data.pictures import INTERPOLATIONS, img_to_array, resized, save_img
from kerasish.data.splits import Listed
from kerasish.preprocessing.augmenter import Augmenter, numpy_seeded

if TYPE_CHECKING:
    from pandas import DataFrame

_CLASS_MODES = ("categorical", "binary", "sparse")
# `numpy.random` is one generator for all threads, so seeded batches are made one at a time.
_turn = threads.Lock()


class Iterator(PyDataset):
    """Batches of `n` rows. `fit` and indexing see one epoch; `next` and `for` go on for ever.

    With a `seed`, two iterators over equally many images make the same changes, as masks need. Subclasses
    define `_get_batches_of_transformed_samples(rows)`.
    """

    def __init__(self, n: int, batch_size: int, shuffle: bool, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n = self.samples = n
        self.batch_size = arguments.integer("batch_size", batch_size)
        self.shuffle, self.seed = shuffle, seed
        self.batch_index = self.total_batches_seen = 0
        self.index_array: np.ndarray | None = None

    @property
    def shuffles_rows(self) -> bool:
        return self.shuffle

    def in_order(self) -> Self:
        twin = copy.copy(self)
        twin.shuffle, twin.index_array = False, None
        return twin if self.shuffle else self

    def _get_batches_of_transformed_samples(self, index_array: np.ndarray) -> Tree:
        raise NotImplementedError

    def _next_seed(self) -> int | None:
        return None if self.seed is None else self.seed + self.total_batches_seen

    def _order(self) -> np.ndarray:
        if self.index_array is None:
            self.index_array = np.random.permutation(self.n) if self.shuffle else np.arange(self.n)
        return self.index_array

    def __len__(self) -> int:
        return -(-self.n // self.batch_size)

    def __getitem__(self, index: int) -> Tree:
        with contextlib.nullcontext() if self.seed is None else _turn, numpy_seeded(self._next_seed()):
            rows = self.rows_of_batch(self._order(), index, self.batch_size)
            self.total_batches_seen += 1
            return self._get_batches_of_transformed_samples(rows)

    def on_epoch_begin(self) -> None:
        with numpy_seeded(self._next_seed()):  # Here, so that workers all get the same order.
            self._order()

    def on_epoch_end(self) -> None:
        self.index_array = None

    def reset(self) -> None:
        """Make `next` begin an epoch."""
        self.batch_index = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tree:
        with _turn:
            index, self.batch_index = self.batch_index, (self.batch_index + 1) % len(self)
            if index == 0:
                self.index_array = None
            return self[index]


def _subset(count: int, augmenter: Augmenter, subset: str | None) -> slice:
    if arguments.one_of("subset", subset, ("training", "validation", None)) is None:
        return slice(None)
    if subset == "validation" and not augmenter.validation_split:
        raise ValueError("subset='validation' needs ImageDataGenerator(validation_split=...).")
    cut = int(count * augmenter.validation_split)
    return slice(cut) if subset == "validation" else slice(cut, None)


class _ImageIterator(Iterator, Listed):
    def __init__(
        self,
        n: int,
        image_data_generator: Augmenter,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int | None = None,
        save_to_dir: PathLike | None = None,
        save_prefix: str = "",
        save_format: str = "png",
    ) -> None:
        if not n:
            raise ValueError("There are no images: check the path or the arrays, and `validation_split`.")
        super().__init__(n, batch_size, shuffle, seed)
        self.image_data_generator = image_data_generator
        self.save_to_dir, self.save_prefix, self.save_format = save_to_dir, save_prefix, save_format

    def _augmented(self, images: np.ndarray, rows: np.ndarray) -> np.ndarray:
        batch = self.image_data_generator.augmented(images)
        for image, row in zip(batch, rows, strict=True) if self.save_to_dir else ():
            name = f"{self.save_prefix}_{row}_{os.urandom(4).hex()}.{self.save_format}"
            save_img(os.path.join(self.save_to_dir or "", name), image, self.image_data_generator.data_format)
        return batch


class NumpyArrayIterator(_ImageIterator):
    """What `ImageDataGenerator.flow` returns."""

    def __init__(
        self,
        x: Any,
        y: Any,
        image_data_generator: Augmenter,
        *,
        sample_weight: Any = None,
        subset: str | None = None,
        ignore_class_split: bool = False,
        **options: Any,
    ) -> None:
        others = []
        if isinstance(x, (list, tuple)) and len(x) and np.ndim(x[0]) == 4:
            x, *others = x
            others = others[0] if len(others) == 1 and isinstance(others[0], list) else others
        images = image_data_generator.checked_images(x)
        part = _subset(len(images), image_data_generator, subset)

        def chosen(name: str, values: Any) -> Any:
            if values is not None and len(values) != len(images):
                raise ValueError(f"There are {len(images)} images, but `{name}` has {len(values)} rows.")
            return None if values is None else to_numpy(values)[part]

        self.x, self.x_misc = images[part], [chosen("x[1]", other) for other in others]
        self.y, self.sample_weight = chosen("y", y), chosen("sample_weight", sample_weight)
        if y is None and sample_weight is not None:
            raise ValueError("`sample_weight` needs `y`.")
        super().__init__(len(self.x), image_data_generator, **options)
        self.subset = subset
        if subset and y is not None and not ignore_class_split and _misses_classes(to_numpy(y), self.y):
            raise ValueError(
                f"The {subset} subset lacks some of the classes. Shuffle the arrays first, or pass "
                "ignore_class_split=True if `y` does not hold classes."
            )

    def sample_keys(self) -> set[Any]:
        return set((self.x.ctypes.data + self.x.strides[0] * np.arange(self.n)).tolist())

    def _get_batches_of_transformed_samples(self, index_array: np.ndarray) -> Tree:
        images = self._augmented(self.x[index_array], index_array)
        x = [images, *(other[index_array] for other in self.x_misc)] if self.x_misc else images
        rest = [part[index_array] for part in (self.y, self.sample_weight) if part is not None]
        return (x, *rest) if rest else x


def _misses_classes(whole: np.ndarray, part: np.ndarray) -> bool:
    if whole.dtype.kind == "f" and (whole != whole.round()).any():
        return False
    if whole.ndim == 2 and whole.shape[1] > 1:
        return bool((whole.any(0) != part.any(0)).any())
    return len(np.unique(part)) < len(np.unique(whole))


class _FileIterator(_ImageIterator):
    sample_weight: np.ndarray | None = None
    labels: Any = None
    classes: Any

    def __init__(
        self,
        filepaths: list[str],
        image_data_generator: Augmenter,
        class_mode: str | None,
        target_size: Sequence[int] = (256, 256),
        color_mode: str = "rgb",
        interpolation: str = "nearest",
        keep_aspect_ratio: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(len(filepaths), image_data_generator, **options)
        self.filepaths, self.class_mode = filepaths, class_mode
        self.color_mode = arguments.one_of("color_mode", color_mode, COLOR_MODES)
        self.target_size = arguments.integers("target_size", target_size, 2)
        self.interpolation = arguments.one_of("interpolation", interpolation, INTERPOLATIONS)
        self.keep_aspect_ratio = keep_aspect_ratio
        self.image_shape = self._read(0).shape

    def sample_keys(self) -> set[Any]:
        return set(map(os.path.abspath, self.filepaths))

    def named_classes(self) -> list[str] | None:
        return list(map(str, self.class_indices)) if self.class_mode in _CLASS_MODES else None

    def used_labels(self) -> set[int]:
        return {int(number) for label in self.labels for number in as_list(label)}

    def relabelled(self, names: list[str], numbers: np.ndarray) -> Self:
        twin = copy.copy(self)
        twin._name_classes(names)
        twin.classes = twin.labels = [numbers[label].tolist() for label in self.labels]
        return twin

    def _name_classes(self, names: Sequence[Any]) -> None:
        if len(set(names)) < len(names):
            raise ValueError(f"`classes` must be different, but got {list(names)}.")
        self.class_indices = {name: number for number, name in enumerate(names)}
        self.num_classes = len(names)
        if self.class_mode == "binary" and len(names) > 2:
            raise ValueError(
                f"class_mode='binary' needs two classes, but there are {list(names)}. Choose two with "
                "`classes`, or use class_mode='categorical' or 'sparse'."
            )

    def _read(self, row: int) -> np.ndarray:
        path, generator = self.filepaths[row], self.image_data_generator
        with naming_the_file(path):
            image = open_upright(path)
            image = image if is_wide(image) else in_mode(image, COLOR_MODES[self.color_mode])
            image = resized(image, self.target_size, self.interpolation, self.keep_aspect_ratio)
        # As in `load_img`, grey is not scaled.
        pixels = image if self.color_mode == "grayscale" else pixels_of(image, self.color_mode)
        return img_to_array(pixels, generator.data_format, generator.dtype)

    def _get_batches_of_transformed_samples(self, index_array: np.ndarray) -> Tree:
        x = self._augmented(np.stack([self._read(row) for row in index_array]), index_array)
        y: Any
        if self.class_mode is None:
            return x
        if self.class_mode == "input":
            y = x.copy()
        elif self.class_mode == "multi_output":
            y = [column[index_array] for column in self.labels]
        elif self.class_mode == "raw":
            y = self.labels[index_array]
        elif self.class_mode == "categorical":
            y = np.zeros((len(x), self.num_classes), x.dtype)
            for target, row in zip(y, index_array, strict=True):
                target[self.labels[row]] = 1
        else:
            y = np.array([self.labels[row] for row in index_array], x.dtype)
        return (x, y) if self.sample_weight is None else (x, y, self.sample_weight[index_array])


class DirectoryIterator(_FileIterator):
    """What `flow_from_directory` returns. `filenames` and their `classes` are in alphabetical order."""

    def __init__(
        self,
        directory: PathLike,
        image_data_generator: Augmenter,
        *,
        classes: Sequence[str] | None = None,
        class_mode: str | None = "categorical",
        follow_links: bool = False,
        subset: str | None = None,
        **options: Any,
    ) -> None:
        arguments.one_of("class_mode", class_mode, (*_CLASS_MODES, "input", None))
        self.directory = os.fspath(directory)
        by_class = directories.files_by_class(self.directory, _listed(classes), follow_links, "classes")
        names, found = list(by_class), map(image_files, by_class.values())
        groups = [files[_subset(len(files), image_data_generator, subset)] for files in found]
        paths = [path for group in groups for path in group]
        if not paths and not subset:
            raise ValueError(
                f"Found no images in the folders of {self.directory}. They must lie in a folder for each "
                "class; for images that lie in it directly, pass classes=['.'] and class_mode=None."
            )
        super().__init__(paths, image_data_generator, class_mode, **options)
        self.subset, self.infers_classes = subset, classes is None
        self._name_classes(names)
        self.filenames = [os.path.relpath(path, self.directory) for path in paths]
        self.classes = self.labels = np.arange(len(names), dtype=np.int32).repeat(list(map(len, groups)))
        processes.say(f"Found {self.n} images belonging to {self.num_classes} classes.")


def _listed(classes: Sequence[Any] | Mapping[Any, int] | None) -> list[Any] | None:
    """Take another flow's `class_indices` too."""
    if isinstance(classes, Mapping):
        return sorted(classes, key=classes.__getitem__)
    return None if classes is None else list(classes)


def _rows_of_classes(labels: list[list[Any]], classes: list[Any]) -> list[bool]:
    """Tell which rows have one of the classes, or are meant to have no label."""
    wanted = set(classes)
    is_kept = [not label or not wanted.isdisjoint(label) for label in labels]
    if not all(is_kept) and (absent := wanted.difference(*labels)):
        raise ValueError(
            f"`classes` names {sorted(absent, key=str)}, which no row has, and leaves out rows with labels such "
            f"as {labels[is_kept.index(False)]}. Check the spelling; if it is right, drop those rows first."
        )
    return is_kept


def _require_every_class_trained(labels: list[str], held_out: int) -> None:
    """The rows cannot be split class by class: a second flow, of masks say, must get the same ones."""
    names, numbers = np.unique(labels[::-1], return_inverse=True)
    if classes := untrained_classes(torch.from_numpy(numbers), len(labels) - held_out):
        raise ValueError(
            f"`validation_split` takes the frame's first {held_out} rows, and with them every row of the classes "
            f"{names[classes[:10]].tolist()}, which would never be trained. Shuffle the frame first, as "
            "`frame.sample(frac=1, random_state=0)` does."
        )


class DataFrameIterator(_FileIterator):
    """What `flow_from_dataframe` returns. `filenames` and their `classes` are in the frame's order."""

    def __init__(
        self,
        dataframe: "DataFrame",
        directory: PathLike | None,
        image_data_generator: Augmenter,
        *,
        x_col: str = "filename",
        y_col: str | list[str] = "class",
        weight_col: str | None = None,
        classes: Sequence[Any] | None = None,
        class_mode: str | None = "categorical",
        subset: str | None = None,
        validate_filenames: bool = True,
        **options: Any,
    ) -> None:
        arguments.one_of("class_mode", class_mode, (*_CLASS_MODES, "input", "multi_output", "raw", None))
        self.directory = os.fspath(directory or "")
        frame, names = dataframe, _listed(classes) or []
        if class_mode in _CLASS_MODES:
            if (missing := frame[y_col].isna()).any():
                raise ValueError(
                    f"The column {y_col!r} has missing labels, first at index {missing.idxmax()!r}. Drop or fill "
                    "those rows."
                )
            labels = list(map(as_list, frame[y_col]))
            names = sorted(set().union(*labels)) if classes is None else names
            frame = frame.loc[_rows_of_classes(labels, names)]
        paths = self._paths(frame, x_col, validate_filenames)
        rows = np.arange(len(frame))[_subset(len(frame), image_data_generator, subset)]
        if subset == "training" and class_mode in _CLASS_MODES:
            _require_every_class_trained(list(map(str, frame[y_col])), len(frame) - len(rows))
        # A frame may list a file several times, as with a row for each of its captions.
        uses = collections.defaultdict[str, Any](itertools.count)
        repeats = [next(uses[path]) for path in paths]
        frame, paths, self._repeats = frame.iloc[rows], [paths[r] for r in rows], [repeats[r] for r in rows]
        self.filenames = frame[x_col].tolist()
        self.subset, self.infers_classes = subset, classes is None
        super().__init__(paths, image_data_generator, class_mode, **options)
        self.sample_weight = None if weight_col is None else frame[weight_col].to_numpy(float)
        if class_mode in _CLASS_MODES:
            self._name_classes(names)
            self.classes = self.labels = list(map(self._numbered, frame[y_col]))
        elif class_mode == "multi_output":
            self.labels = [np.array(frame[column].tolist()) for column in as_list(y_col)]
        elif class_mode == "raw":
            self.labels = frame[y_col].to_numpy()
        suffix = f" belonging to {self.num_classes} classes" if class_mode in _CLASS_MODES else ""
        processes.say(f"Found {self.n} image filenames{suffix}.")

    def _paths(self, frame: "DataFrame", column: str, validates: bool) -> list[str]:
        names = frame[column].tolist()
        kinds = (str, os.PathLike)
        paths = [os.path.join(self.directory, name) if isinstance(name, kinds) else "" for name in names]
        is_file = os.path.isfile if validates else bool
        if faulty := [row for row, path in enumerate(paths) if not is_file(path)]:
            raise ValueError(
                f"{len(faulty)} of the {len(paths)} rows name no file in the column {column!r}, first "
                f"{paths[faulty[0]] or names[faulty[0]]!r} at index {frame.index[faulty[0]]}. Correct the names or "
                "`directory`, or drop those rows."
            )
        return paths

    def sample_keys(self) -> set[Any]:
        paths = map(os.path.abspath, self.filepaths)
        return {(path, use) if use else path for path, use in zip(paths, self._repeats, strict=True)}

    def _numbered(self, label: object) -> int | list[int]:
        if not isinstance(label, (list, tuple)):
            return self.class_indices[label]
        if self.class_mode != "categorical":
            raise ValueError(f"Several labels for an image, as in {label}, need class_mode='categorical'.")
        return [self.class_indices[name] for name in label if name in self.class_indices]

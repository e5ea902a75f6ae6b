"""The part of a model that goes to configs and files."""

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from kerasish import processes
from kerasish.core import registry, signatures
from kerasish.core.files import PathLike
from kerasish.core.registry import is_builtin
from kerasish.core.tree import Tree
from kerasish.layers.base import symbolic
from kerasish.models import graph_config
from kerasish.models.functional import Graph
from kerasish.saving import api, backups, export, objects
from kerasish.training.loops import Loops

_FAMILIES = {"optimizer": "optimizers", "loss": "losses", "metrics": "metrics", "weighted_metrics": "metrics"}


class Persistence(Loops):
    """A model's config, and its files in Keras's formats."""

    if TYPE_CHECKING:

        @functools.cached_property
        def _graph(self) -> Graph | None: ...

    def save(self, filepath: PathLike, overwrite: bool = True, include_optimizer: bool = True) -> None:
        """Write the architecture, the weights and the state of training to a `.keras` file.

        The earlier file stays whole if this fails. Without `include_optimizer` the model loads uncompiled.
        """
        api.save_model(self, filepath, overwrite, include_optimizer)

    def save_weights(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Write the weights and the state of training to a `.weights.h5` file. This works for any model."""
        api.save_weights(self, filepath, overwrite)

    def load_weights(
        self,
        filepath: PathLike,
        skip_mismatch: bool = False,
        *,
        by_name: bool = False,
        ignore_config: bool = False,
    ) -> None:
        """Take the weights of a `.weights.h5`, `.keras` or legacy `.h5` file. `initial_epoch` continues its run.

        Nothing changes unless every layer fits. With `skip_mismatch`, those that do not are left as they are.
        `by_name` takes from a legacy file only the layers whose names match. With `ignore_config`, a layer may
        have other settings, such as another activation, than the file's.
        """
        api.load_weights(self, filepath, skip_mismatch, by_name=by_name, ignore_config=ignore_config)

    def export(self, filepath: PathLike, format: str | None = None, *, input_signature: Tree = None) -> None:
        """Write what `predict` computes, for use without kerasish. The earlier file stays whole if this fails.

        Args:
            filepath: Where to write.
            format: "onnx" (this needs the "onnx" extra), or "torch" for `torch.export.load`. By default the
                suffix decides: ".onnx" or ".pt2".
            input_signature: An `Input` for each input, whose None sizes stay open, or an example batch, whose
                first axis does. By default the model's own Inputs.
        """
        processes.write_once(filepath, lambda: export.export(self, filepath, format, input_signature))

    def save_backup(self, filepath: PathLike) -> None:
        """During `fit`, write all that it needs to go on from here. BackupAndRestore calls this."""
        backups.save(self, filepath)

    def restore_backup(self, filepath: PathLike) -> None:
        """At the start of `fit`, go to where `save_backup` left off."""
        backups.restore(self, filepath)

    def notes_in(self, filepath: PathLike) -> dict[str, Any]:
        """Return the `file_notes` that callbacks held when a file was saved."""
        return api.read_notes(filepath)

    def to_json(self, **kwargs: Any) -> str:
        """Return the architecture as JSON, for `model_from_json`. Keywords go to `json.dumps`."""
        return objects.to_json(objects.serialize_keras_object(self), **kwargs)

    def get_config(self) -> dict[str, Any]:
        """Return the layers and their connections, or the arguments of a subclass that makes its own."""
        with registry.session("write"):
            given = self._given_by_name()
            config = self._structure_config(given)
            if config is None:
                config = super().get_config()
                if "layers" not in given:  # A Sequential's own, which its constructor will make again.
                    config.pop("layers", None)
                return config
            own = {"name": self.name, "trainable": self.trainable}
            if self._narrow is not None:
                own["dtype"] = self.dtype_policy.name
            if self.activity_regularizer is not None:
                own["activity_regularizer"] = self.activity_regularizer
            if is_builtin(type(self).get_config):
                own = {key: value for key, value in given.items() if key not in config} | own
            return registry.serialize(own) | config

    def _given_by_name(self) -> dict[str, Any]:
        """The arguments that a subclass's own constructor got, with *args under our names for them."""
        if is_builtin(type(self).__init__):
            return {}
        args, kwargs = self._given
        spec = signatures.names(type(self).__init__)
        ours: Any = next(base for base in type(self).__mro__ if is_builtin(base))
        names = [*spec.args[1:], *signatures.names(ours.__init__).args[1:]]
        return dict(zip(names, args, strict=False)) | kwargs

    def _passes_arguments_on(self) -> bool:
        """Whether the constructor is ours, or takes *args as if it were."""
        constructor = inspect.unwrap(type(self).__init__)
        return is_builtin(constructor) or signatures.names(constructor).varargs is not None

    def _structure_config(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """Describe the layers, unless the constructor makes them. What is described leaves `given`."""
        names = [key for key, value in given.items() if symbolic.holds_symbolic(value)]
        if self._graph is None or not (names or self._passes_arguments_on()):
            return None
        config = graph_config.describe(self._graph, self)
        for name in names:
            del given[name]
        return config | ({} if set(names) <= {"inputs", "outputs"} else {"graph_arguments": names})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        """Make a model with new weights from what `get_config` returned, here or in Keras."""
        with registry.custom_object_scope(custom_objects), registry.session("read"):
            config = dict(config)
            model = cls._from_structure(config)
            return super().from_config(config) if model is None else model

    @classmethod
    def _from_structure(cls, config: dict[str, Any]) -> Self | None:
        if not config.keys() >= set(graph_config.GRAPH_KEYS):
            return None
        endpoints = graph_config.rebuild({key: config.pop(key) for key in graph_config.GRAPH_KEYS})
        names = config.pop("graph_arguments", ("inputs", "outputs"))
        return cls._holding(dict(zip(names, endpoints, strict=True)), config)

    @classmethod
    def _holding(cls, parts: dict[str, Any], config: dict[str, Any]) -> Self:
        # Set directly: through the constructor, the model's flag would overwrite those of its layers.
        trainable, name = config.pop("trainable", True), config.pop("name", None)
        model = cls(**parts, **registry.deserialize(config))
        vars(model).update(_trainable=bool(trainable), name=name or model.name)
        return model

    def get_compile_config(self) -> dict[str, Any] | None:
        """Return what `compile` was given, or None before that."""
        if self._compiled is None:
            return None
        return registry.serialize({"optimizer": self.optimizer} | self._compiled.arguments)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compile with what `get_compile_config` returned."""
        if self.overrides("compile"):
            warnings.warn(
                f"{type(self).__name__} has its own `compile`, so it was loaded uncompiled. Call that and "
                "then `load_weights` on the same file, or define `get_compile_config` and "
                "`compile_from_config`.",
                stacklevel=2,
            )
            return
        self.compile(
            **{
                key: registry.deserialize(value, family=_FAMILIES.get(key, "layers"))
                for key, value in config.items()
            }
        )

"""Model: a layer that can be trained, and that may be defined by a graph of other layers.

It holds the documented methods. Its `Topology` runs the layers, and its `Trainer` does the work of `fit`.
"""

import contextlib
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from kerasish import processes
from kerasish.callbacks import History
from kerasish.callbacks.base import Callbacks, Logs
from kerasish.core import registry, tree
from kerasish.core.files import PathLike
from kerasish.core.names import numbered, suggestion
from kerasish.core.owned import graph_of, state_of
from kerasish.core.registry import is_builtin, register
from kerasish.core.tree import Tree
from kerasish.data import unpack_x_y_sample_weight
from kerasish.layers.base import forward_pass, masking, symbolic, torch_modules, tracking
from kerasish.layers.base.attributes import replaceable
from kerasish.layers.base.context import having
from kerasish.layers.base.layer import Layer
from kerasish.layers.base.shapes import shapes_of
from kerasish.layers.base.spec import Spec
from kerasish.layers.base.symbolic import KerasTensor
from kerasish.metrics import Metric
from kerasish.models import graph_config, summary
from kerasish.models import inputs as declared
from kerasish.models.config import describe, model_holding
from kerasish.models.functional import Graph
from kerasish.models.topology import Topology, unwrapped
from kerasish.optimizers import Optimizer
from kerasish.saving import api, backups, export, objects
from kerasish.training.checks import build_all
from kerasish.training.columns import known_columns
from kerasish.training.trainer import OPTIONS, Trainer, as_logs, checked_option
from kerasish.training.user_code import overrides

_FAMILIES = {"optimizer": "optimizers", "loss": "losses", "metrics": "metrics", "weighted_metrics": "metrics"}


def _compile_option(name: str) -> Any:
    """An argument of `compile` as a property, which may be changed afterwards."""

    def get(model: "Model") -> Any:
        step = model.kerasish_trainer.compiled
        return OPTIONS[name] if step is None else step.arguments[name]

    def change(model: "Model", value: object) -> None:
        value = checked_option(name, value)
        model.kerasish_trainer.require_compiled(f"{name} = {value!r}").arguments[name] = value

    return property(get, change, doc=f"What `compile` was given as `{name}`.")


class Model(Layer, knows_output_shape=False, hands_down_arguments=False):
    """Layers with `compile`, `fit`, `evaluate` and `predict`.

    Either pass the symbolic `inputs` and `outputs` of a graph, or subclass it and write `call`. The `x` of `fit`,
    `evaluate` and `predict` is an array, a tensor, a DataFrame or a sparse matrix (a list or dict of them for several
    inputs), or a source of batches: a PyDataset, a torch Dataset or DataLoader, or any iterable of `(x, y)`.

    >>> from kerasish.layers import Dense, Input
    >>> inputs = Input((3,))
    >>> Model(inputs, Dense(2)(inputs)).count_params()
    8
    """

    not_in_config = (*Layer.not_in_config, "inputs", "outputs")
    # These serve the loops, so a recording of the model does not depend on them.
    optimizer: Optimizer | None
    loss: Tree
    history: History | None
    stop_training: bool
    stop_evaluating: bool
    stop_predicting: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        kind: Any = Functional if cls is Model and (args or "inputs" in kwargs) else cls
        return super().__new__(kind, *args, **kwargs)

    def __init__(self, inputs: Tree = None, outputs: Tree = None, **kwargs: Any) -> None:
        trainable = kwargs.pop("trainable", True)
        super().__init__(**kwargs)
        self.kerasish_topology, self.kerasish_trainer = Topology(), Trainer(self)
        self.optimizer = self.loss = self.history = None
        self.stop_training = self.stop_evaluating = self.stop_predicting = False
        if inputs is not None or outputs is not None:
            self.kerasish_topology.hold(self, Graph(inputs, outputs))
        if not trainable:
            self.trainable = False

    # Training

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Tree = None,
        loss_weights: Tree = None,
        metrics: Tree = None,
        weighted_metrics: Tree = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        """Choose how to train. This is Keras's `compile`; `torch.compile(model)` works too.

        Args:
            optimizer: A name, one of `kerasish.optimizers`, or any `torch.optim.Optimizer`.
            loss: A name, a `Loss` or a function `(y_true, y_pred)`; a list or dict for several outputs.
            loss_weights: What each output's loss is multiplied by.
            metrics: What to report. Sample weights do not apply to these.
            weighted_metrics: What to report with sample weights applied.
            run_eagerly: Run every step as ordinary Python, without recording it.
            steps_per_execution: Call callbacks' training batch hooks once in so many steps.
            jit_compile: By default a recorded step runs as generated code. False keeps torch's kernels. True
                records your own layers and losses too, whose Python then runs only once. On CUDA a
                recorded step is a CUDA graph.
            auto_scale_loss: Wrap the optimizer in a `LossScaleOptimizer` if any layer is "mixed_float16".
        """
        options = {
            "loss": loss,
            "loss_weights": loss_weights,
            "metrics": metrics,
            "weighted_metrics": weighted_metrics,
            "run_eagerly": run_eagerly,
            "steps_per_execution": steps_per_execution,
            "jit_compile": jit_compile,
        }
        scaling = {} if auto_scale_loss else {"auto_scale_loss": False}  # Configs omit the default.
        self.kerasish_trainer.compile(optimizer, options | scaling)

    run_eagerly = _compile_option("run_eagerly")
    jit_compile = _compile_option("jit_compile")
    steps_per_execution = _compile_option("steps_per_execution")

    @property
    def compiled(self) -> bool:
        """Whether `compile` has been called."""
        return self.kerasish_trainer.compiled is not None

    def fit(
        self,
        x: Any = None,
        y: Tree = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | None = None,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Tree = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Collection[int] = 1,
    ) -> History:
        """Train until epoch `epochs`, and return the history of the loss and the metrics.

        Args:
            x: The inputs, or a source of batches.
            y: The targets, unless `x` yields them.
            batch_size: Rows a step: by default 32, or all of them for Newton and LevenbergMarquardt.
            epochs: The number of the last epoch.
            verbose: 0 is silent, 1 draws a bar where it can, and 2 prints a line an epoch.
            callbacks: A list of `Callback`s.
            validation_split: Validate on this share of the rows, taken from the end before any shuffling.
            validation_data: `(x, y)`, `(x, y, sample_weight)` or a source of batches.
            shuffle: Whether each epoch takes the rows in a new order: by default yes, unless a layer is stateful.
                A generator or a loader keeps its own order.
            class_weight: What each class's loss is multiplied by.
            sample_weight: What each row's, or each time step's, loss is multiplied by.
            initial_epoch: How many epochs an earlier call has done. Above 0, a run that was loaded goes on.
            steps_per_epoch: End each epoch after so many steps. The next goes on from there.
            validation_steps: Validate on at most so many batches.
            validation_batch_size: Rows a validation step.
            validation_freq: Validate every so many epochs, or after the epochs in this collection.

        Raises:
            FloatingPointError: If the loss turns NaN or infinite. The weights are then finite again.
        """
        return self.kerasish_trainer.fit(
            x, y, batch_size, epochs, verbose, callbacks, validation_split, validation_data, shuffle, class_weight,
            sample_weight, initial_epoch, steps_per_epoch, validation_steps, validation_batch_size, validation_freq,
        )  # fmt: skip

    def evaluate(
        self,
        x: Any = None,
        y: Tree = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Tree = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
    ) -> Any:
        """Return the loss, or a list of the loss and the metrics in the order of `metrics_names`.

        Without `batch_size`, batches are as large as is fastest where that cannot change the result, and
        otherwise have 32 rows. `steps` limits their number.
        """
        logs = self.kerasish_trainer.evaluate(x, y, batch_size, verbose, sample_weight, steps, callbacks)
        return _as_result(logs, return_dict)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Tree:
        """Return the model's outputs as NumPy arrays. `batch_size` and `steps` work as in `evaluate`.

        A DataLoader or a flow that shuffles is read in the order of its data set.
        There are no metrics to print, so `verbose` decides only whether a long run draws a bar.
        """
        return self.kerasish_trainer.predict(x, batch_size, verbose, steps, callbacks)

    def train_on_batch(
        self,
        x: Any,
        y: Tree = None,
        sample_weight: Tree = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Make one step on these rows, and return their loss and metrics as `evaluate` does."""
        logs = self.kerasish_trainer.train_on_batch(x, y, sample_weight, class_weight)
        return _as_result(logs, return_dict)

    def test_on_batch(
        self, x: Any, y: Tree = None, sample_weight: Tree = None, return_dict: bool = False
    ) -> Any:
        """Return the loss and metrics of these rows, taken as one batch."""
        return _as_result(self.kerasish_trainer.test_on_batch(x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Tree:
        """Return the outputs for these rows, taken as one batch."""
        return self.kerasish_trainer.predict_on_batch(x)

    # One batch, for subclasses to override

    def train_step(self, data: Tree) -> dict[str, Any]:
        """Train on one batch, and return the metrics. Override it for a training rule of your own."""
        trainer, batch = self.kerasish_trainer, _batch_in(self, data)
        if not trainer.step.has_built_model:
            build_all(self, batch[0])
            trainer.step.has_built_model = True
        with _switched_to(self, training=True):
            trainer.step.train_eagerly(batch)
        return trainer.or_reported(trainer.metric_results())

    def test_step(self, data: Tree) -> dict[str, Any]:
        """Evaluate one batch, and return the metrics."""
        trainer, batch = self.kerasish_trainer, _batch_in(self, data)
        with _switched_to(self, training=False):
            trainer.step.count(batch, *trainer.step.measure(*batch))
        return trainer.or_reported(trainer.metric_results())

    def predict_step(self, data: Tree) -> Tree:
        """Return the predictions for one batch."""
        with _switched_to(self, training=False):
            return self(unpack_x_y_sample_weight(data)[0])

    def compute_loss(
        self,
        x: Tree = None,
        y: Tree = None,
        y_pred: Tree = None,
        sample_weight: Tree = None,
        training: bool = True,
    ) -> Tensor:
        """Return the loss of a batch: the compiled losses plus `losses`. Override it to train on another."""
        y, y_pred, sample_weight = forward_pass.as_extras(self, (y, y_pred, sample_weight))
        step = self.kerasish_trainer.step
        step.check_labels_if_own(y, y_pred, "train_step", "test_step", "compute_loss")
        measurement = step.compiled_loss(y, y_pred, sample_weight)
        if step.tracker.parts:
            step.tracker.add_parts(measurement, len(tree.flatten(y_pred)[0]))
        return measurement.total

    def compute_metrics(self, x: Tree, y: Tree, y_pred: Tree, sample_weight: Tree = None) -> dict[str, Any]:
        """Update the compiled metrics with a batch, and return every metric's value."""
        metrics = self.kerasish_trainer.require_compiled("compute_metrics").metrics
        if metrics is not None:
            metrics.update_state(y, y_pred, sample_weight)
        return self.kerasish_trainer.metric_results()

    # Metrics

    @property
    def metrics(self) -> list[Metric]:
        """The loss tracker, the compiled metrics as one, and every metric that is an attribute of a layer."""
        return self.kerasish_trainer.metrics()

    @property
    def metrics_names(self) -> list[str]:
        """The names of the values that `evaluate` returns. Compiled metrics have theirs after the first batch."""
        return list(self.kerasish_trainer.or_reported(self.get_metrics_result()))

    def reset_metrics(self) -> None:
        """Start every metric afresh."""
        for metric in self.metrics:
            metric.reset_state()

    def get_metrics_result(self) -> Logs:
        """Return each metric's present value."""
        return as_logs(self.kerasish_trainer.metric_results())

    # As a layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_one_tensor = args and isinstance(args[0], Tensor)
        if not is_one_tensor and declared.has_frames((args, kwargs)) and (columns := known_columns(self)):
            if args:
                args = declared.in_column_order(args[0], columns), *args[1:]
            elif (first := next(iter(self.kerasish_class.call_signature.names), None)) in kwargs:
                kwargs[first] = declared.in_column_order(kwargs[first], columns)
        if self.built:
            return super().__call__(*args, **kwargs)
        with having("builds", True):
            return super().__call__(*args, **kwargs)

    def call(self, inputs: Tree, training: bool | None = None, mask: Tree = None) -> Tree:
        """Run the layers. A subclass defines its own computation here."""
        if training is None or bool(training) == self.training:
            return self.kerasish_topology.run(self, inputs, mask)
        with self.in_mode(bool(training)):  # Asked for through `super().call`.
            return self.kerasish_topology.run(self, inputs, mask)

    def kerasish_convert_input(self, value: Any) -> Any:
        value = super().kerasish_convert_input(value)
        # Bytes are pixels, on which a subclass's arithmetic would wrap around. Wider integers may be ids.
        is_bytes = isinstance(value, Tensor) and value.dtype is torch.uint8
        return value.to(self.torch_dtype) if is_bytes and self.autocast else value

    def symbolic_outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if not self.built:
            self.build_for(args, kwargs)
        graph, is_plain_call = graph_of(self), len(args) <= 1 and kwargs.get("mask") is None
        if graph is None or not (is_plain_call and is_builtin(type(self).forward)):
            return super().symbolic_outputs(args, kwargs)
        values = self.kerasish_topology.conformed(self, graph, args[0])
        pairs = zip(values, graph.flat_inputs, strict=True)  # Each is cast to its Input's type.
        specs = [KerasTensor(Spec(value.shape, tensor.dtype, value.mask_rank)) for value, tensor in pairs]
        return graph.run(specs, lambda node, *call: symbolic.infer(node.operation, *call))

    def compute_output_shape(self, input_shape: Tree) -> Tree:
        if self.kerasish_topology.graph is None:
            return super().compute_output_shape(input_shape)
        return shapes_of(self.symbolic_outputs((symbolic.specs_for(input_shape, self.dtype),), {}))

    def check_values(self, inputs: Tree) -> None:
        self.kerasish_topology.check_values(self, inputs)

    @property
    def rows_are_independent(self) -> bool:  # type: ignore[override]
        """False if the graph asks for batch statistics, or has a function that may mix rows."""
        return (graph := graph_of(self)) is None or not any(
            node.kwargs.get("training")
            or not (isinstance(node.operation, nn.Module) or masking.is_elementwise(node.operation))
            for node in graph.nodes
        )

    def computes_with_user_code(self) -> bool:
        """Internal. Whether the model's own forward pass, apart from its layers', is not ours."""
        return overrides(self, "forward", "__call__", "compute_mask", "compute_loss")

    # Structure

    @property
    def layers(self) -> list[nn.Module]:
        """The model's layers. A graph's include its InputLayers."""
        tracking.refresh(self)
        layers = list(dict.fromkeys(torch_modules.layers_in(self)))
        for layer in layers:
            if not hasattr(layer, "name"):  # Those in torch's lists and dicts have no name yet.
                torch_modules.adopt(layer)
        return layers

    def get_layer(self, name: str | None = None, index: int | None = None) -> nn.Module:
        """Return the layer with this name, or at this position of `layers`."""
        layers = self.layers
        if (name is None) == (index is None):
            raise ValueError("`get_layer` takes either a name or an index.")
        if index is not None:
            if not -len(layers) <= index < len(layers):
                raise ValueError(
                    f"Model '{self.name}' has {len(layers)} layers, so there is none at index {index}."
                )
            return layers[index]
        by_name = {str(layer.name): layer for layer in layers if hasattr(layer, "name")}
        if name not in by_name:
            raise ValueError(f"Model '{self.name}' has no layer named {name!r}. {suggestion(name, by_name)}")
        return by_name[str(name)]

    @replaceable
    def inputs(self) -> list[KerasTensor]:
        """The symbolic inputs, as a flat list."""
        return symbolic.handed_out(self.kerasish_topology.required_graph(self).flat_inputs)

    @replaceable
    def outputs(self) -> list[KerasTensor]:
        """The symbolic outputs, as a flat list."""
        return symbolic.handed_out(self.kerasish_topology.required_graph(self).flat_outputs)

    @replaceable
    def input(self) -> Tree:
        """The symbolic inputs, as they were declared."""
        graph = graph_of(self)
        return super().input if graph is None else symbolic.handed_out(unwrapped(graph.inputs))

    @replaceable
    def output(self) -> Tree:
        """The symbolic outputs, as they were declared."""
        graph = graph_of(self)
        return super().output if graph is None else symbolic.handed_out(unwrapped(graph.outputs))

    @replaceable
    def input_shape(self) -> Tree:
        return shapes_of(self.input)

    @replaceable
    def output_shape(self) -> Tree:
        return shapes_of(self.output)

    @replaceable
    def output_names(self) -> list[str] | None:
        """The names of the layers that make the outputs, numbered where one layer makes several."""
        if (graph := graph_of(self)) is None:
            return None
        names = numbered(tensor.name for tensor in graph.flat_outputs)
        return [name.removesuffix("_0") for name in names]

    def summary(
        self,
        line_length: int | None = None,
        print_fn: Callable[[str], object] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
    ) -> None:
        """Print a table of the layers, their output shapes and their numbers of weights."""
        for line in summary.lines(self, line_length, expand_nested, show_trainable):
            (print_fn or processes.say)(line)

    # Files and configs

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
        """Internal. During `fit`, write all that it needs to go on from here. BackupAndRestore calls this."""
        backups.save(self, filepath)

    def restore_backup(self, filepath: PathLike) -> None:
        """Internal. At the start of `fit`, go to where `save_backup` left off."""
        backups.restore(self, filepath)

    def notes_in(self, filepath: PathLike) -> dict[str, Any]:
        """Internal. Return the `file_notes` that callbacks held when a file was saved."""
        return api.read_notes(filepath)

    def to_json(self, **kwargs: Any) -> str:
        """Return the architecture as JSON, for `model_from_json`. Keywords go to `json.dumps`."""
        return objects.to_json(objects.serialize_keras_object(self), **kwargs)

    def get_config(self) -> dict[str, Any]:
        """Return the layers and their connections, or the arguments of a subclass that makes its own."""
        return describe(self, super().get_config)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        """Make a model with new weights from what `get_config` returned, here or in Keras."""
        with registry.custom_object_scope(custom_objects), registry.session("read"):
            config = dict(config)
            if not config.keys() >= set(graph_config.GRAPH_KEYS):
                return super().from_config(config)
            endpoints = graph_config.rebuild({key: config.pop(key) for key in graph_config.GRAPH_KEYS})
            names = config.pop("graph_arguments", ("inputs", "outputs"))
            return model_holding(cls, dict(zip(names, endpoints, strict=True)), config)

    def get_compile_config(self) -> dict[str, Any] | None:
        """Return what `compile` was given, or None before that."""
        step = self.kerasish_trainer.compiled
        return None if step is None else registry.serialize({"optimizer": self.optimizer} | step.arguments)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compile with what `get_compile_config` returned."""
        if overrides(self, "compile"):
            warnings.warn(
                f"{type(self).__name__} has its own `compile`, so it was loaded uncompiled. Call that and "
                "then `load_weights` on the same file, or define `get_compile_config` and "
                "`compile_from_config`.",
                stacklevel=2,
            )
            return
        families = {key: _FAMILIES.get(key, "layers") for key in config}
        self.compile(**{key: registry.deserialize(config[key], family=families[key]) for key in config})

    def __getstate__(self) -> dict[str, Any]:
        # The layers and then the graph come first, so that pickle meets each node after its parents.
        first = {"_modules": self._modules, "kerasish_topology": self.kerasish_topology}
        return first | super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.kerasish_trainer = self.kerasish_trainer.serving(self)
        if (graph := self.kerasish_topology.graph) is not None:
            for node in (*(tensor.node for tensor in graph.flat_inputs), *graph.nodes):
                if layer_state := state_of(getattr(node, "operation", None)):
                    layer_state.nodes.append(node)


@register("models")
class Functional(Model):
    """What `Model(inputs, outputs)` returns."""

    keras_module = "keras.src.models.functional"


def _switched_to(model: Model, training: bool) -> contextlib.AbstractContextManager[None]:
    """If the model has this mode already, its layers keep the modes that a user's step gave them."""
    return having("block_mode", training) if model.training == training else model.in_mode(training)


def _batch_in(model: Model, data: Tree) -> Tree:
    x, y, sample_weight = unpack_x_y_sample_weight(data)
    return x, *forward_pass.as_extras(model, (y, sample_weight))


def _as_result(logs: Logs, return_dict: bool) -> Any:
    return logs if return_dict else unwrapped(list(logs.values()))

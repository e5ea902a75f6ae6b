"""Loss scaling, without which float16 rounds small gradients to zero."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kerasish.core import registry
from kerasish.core.arguments import integer, number
from kerasish.core.names import unique_name
from kerasish.core.torch_private import foreach_mul, foreach_norm
from kerasish.core.variable import Variable
from kerasish.optimizers.foreach import Tensors
from kerasish.optimizers.optimizer import Optimizer
from kerasish.optimizers.torch_optimizer import TorchOptimizer

# Gradients that overflow even at this scale are the model's own fault, and go on to stop `fit`.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-14, 2.0**64
_OWN_ARRAYS = 4


def _passed_on(name: str) -> Any:
    return property(lambda self: getattr(self.inner_optimizer, name), doc=f"The inner optimizer's `{name}`.")


@registry.register("optimizers")
class LossScaleOptimizer(Optimizer):
    """Multiplies the loss by `dynamic_scale`, and gives the inner optimizer the gradients divided by it.

    A step whose gradients overflow is skipped and halves the scale. `dynamic_growth_steps` good steps in a
    row double it. Every other setting, `learning_rate` among them, is read from and written to the inner one.

    `compile` adds this wrapper under "mixed_float16". In your own `train_step`, differentiate
    `optimizer.scale_loss(loss)`: gradients are divided only once that has been called.
    """

    inner_optimizer: Optimizer
    dynamic_scale: Variable

    def __init__(
        self,
        inner_optimizer: Any,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
    ) -> None:
        inner = registry.get("optimizers", inner_optimizer)
        inner = TorchOptimizer(inner) if isinstance(inner, torch.optim.Optimizer) else inner
        if not isinstance(inner, Optimizer) or isinstance(inner, LossScaleOptimizer) or inner.needs_closure:
            raise ValueError(f"`inner_optimizer` must step from one unscaled gradient, but got {inner!r}.")
        scale = number("initial_scale", initial_scale, 0, bounds="()")
        vars(self).update(
            inner_optimizer=inner,
            initial_scale=scale,
            dynamic_growth_steps=integer("dynamic_growth_steps", dynamic_growth_steps),
            name=name or unique_name(type(self).__name__),
            # On the host, which decides whether to step. Kernels on any device read such a scalar.
            step_counter=Variable(torch.tensor(0, dtype=torch.int32), False, "step_counter"),
            dynamic_scale=Variable(torch.tensor(scale, dtype=torch.float32), False, "dynamic_scale"),
            kerasish_has_scaled=False,
        )

    def __getattr__(self, name: str) -> Any:
        if name == "inner_optimizer" or name.startswith("__"):  # While a copy is being made.
            raise AttributeError(name)
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.inner_optimizer, name, value)

    build = _passed_on("build")
    exact_state = _passed_on("exact_state")
    exclude_from_weight_decay = _passed_on("exclude_from_weight_decay")
    finalize_variable_values = _passed_on("finalize_variable_values")
    iterations = _passed_on("iterations")
    learning_rate = _passed_on("learning_rate")
    load_exact_state = _passed_on("load_exact_state")

    def scale_loss(self, loss: Tensor) -> Tensor:
        self.kerasish_has_scaled = True
        return loss * self.dynamic_scale

    def apply(
        self, grads: Iterable[Tensor | None], trainable_variables: Iterable[Tensor] | None = None
    ) -> None:
        gradients = list(grads)
        present = [gradient for gradient in gradients if gradient is not None]
        if not (present and self.kerasish_has_scaled):
            return self.inner_optimizer.apply(gradients, trainable_variables)

        def update(unscaled: Tensors) -> None:
            given = iter(unscaled)
            restored = [None if gradient is None else next(given) for gradient in gradients]
            self.inner_optimizer.apply(restored, trainable_variables)

        return self.__step_if_finite(update, [torch.as_tensor(g).detach().to_dense() for g in present])

    def kerasish_prepare(self, weights: list[Tensor]) -> Callable[[Tensors], object]:
        return functools.partial(self.__step_if_finite, self.inner_optimizer.kerasish_prepare(weights))

    def reset_non_finite_state(self) -> None:
        self.inner_optimizer.reset_non_finite_state()
        self.dynamic_scale.fill_(self.initial_scale)

    @property
    def variables(self) -> list[Variable]:
        """As in Keras: an unused count and rate, the state of the scale, and the inner optimizer's variables."""
        return [*self.__own_variables(), *self.inner_optimizer.variables]

    def state_in_keras_order(self, weights: Sequence[Tensor]) -> list[Tensor]:
        own = [variable.detach() for variable in self.__own_variables()]
        return own + self.inner_optimizer.state_in_keras_order(weights)

    def load_state_in_keras_order(self, weights: Sequence[Tensor], arrays: Sequence[Any]) -> None:
        if len(arrays) != _OWN_ARRAYS or arrays[2].any():  # Keras's holds no more before its first step.
            self.__load(functools.partial(self.inner_optimizer.load_state_in_keras_order, weights), arrays)

    def set_weights(self, weights: Sequence[Any]) -> None:
        self.__load(self.inner_optimizer.set_weights, weights)

    def __step_if_finite(self, update: Callable[[Tensors], object], gradients: Tensors) -> None:
        unscaled, is_good = self.kerasish_unscale(gradients, self.dynamic_scale, self.step_counter)
        if is_good:
            update(unscaled)

    def kerasish_unscale(
        self, gradients: Tensors, scale: Tensor, good_steps: Tensor
    ) -> tuple[Tensors, Tensor]:
        """Return the true gradients and whether to use them. `scale` and `good_steps` move on, in place."""
        unscaled = foreach_mul(gradients, scale.reciprocal().to(gradients[0].device))
        is_finite = torch.stack(foreach_norm(unscaled, 1)).sum().isfinite().to(scale.device)
        is_good = is_finite | (scale <= SMALLEST_SCALE)
        streak = (good_steps + 1) * is_good
        grows = streak >= self.dynamic_growth_steps
        scale.copy_(torch.where(grows, (scale * 2).clamp_max(LARGEST_SCALE), scale.where(is_good, scale / 2)))
        good_steps.copy_(streak * ~grows)
        return unscaled, is_good

    def __own_variables(self) -> list[Variable]:
        rate = Variable(torch.tensor(0.0), False, "learning_rate")
        return [Variable(torch.tensor(0), name="iteration"), rate, self.step_counter, self.dynamic_scale]

    def __load(self, load_inner: Callable[[Sequence[Any]], None], arrays: Sequence[Any]) -> None:
        if len(arrays) <= _OWN_ARRAYS or arrays[2].ndim or arrays[3].ndim:
            raise ValueError("These arrays come from an optimizer without loss scaling.")
        good_steps = integer("step_counter", int(arrays[2]), 0)
        scale = number("dynamic_scale", arrays[3], 0, bounds="()")
        load_inner(arrays[_OWN_ARRAYS:])
        self.step_counter.fill_(good_steps)
        self.dynamic_scale.fill_(scale)

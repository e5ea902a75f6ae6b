"""Optimizers that jump to the lowest point of a quadratic model of the loss."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerasish import config, initializers
from kerasish.core import arguments, registry
from kerasish.core.tensors import as_float64, off_mps
from kerasish.fusion import unfused
from kerasish.optimizers import curvature
from kerasish.optimizers.curvature import Point, Surface, flat
from kerasish.optimizers.optimizer import Closure, Optimizer, Rate

RAISE, LOWER = 3.0, 5.0
LEAST_DAMPING, MOST_DAMPING = 1e-30, 1e30
# A correction beyond this share of its step shows that the step went too far for the model to hold.
LARGEST_CORRECTION = 0.2
# With fewer weights than this and a small batch, waking threads costs more than they save.
FEW_WEIGHTS = 128


class Quadratic(NamedTuple):
    """loss + gradient @ step + step @ matrix @ step / 2, in float64.

    `bend` gives the gradient that the model missed on the way to the present weights, if it can tell.
    """

    loss: Tensor
    gradient: Tensor
    matrix: Tensor
    bend: Callable[[Point], Tensor] | None = None


class SecondOrder(Optimizer):
    """Solves (matrix + damping * scales) @ step = -gradient, and raises the damping until the loss falls.

    scales = |loss| / max(|w|, 1)², so the units of the loss and of large weights do not matter.
    """

    needs_closure = takes_all_rows = True

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        damping: float = 1.0,
        max_weights: int = 5000,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, name=name)
        self.damping = arguments.number("damping", damping, LEAST_DAMPING, MOST_DAMPING)
        self.max_weights = arguments.integer("max_weights", max_weights)
        start = initializers.Constant(self.damping)
        self.current_damping = self.add_variable((), start, "float64", "damping")

    def kerasish_rule(self, *args: Any, **kwargs: Any) -> None:
        raise self._needs_the_loss()

    def _needs_the_loss(self) -> TypeError:
        return TypeError(
            f"{type(self).__name__} needs the loss itself, so gradients are not enough. Use it through `fit` "
            "without a `train_step` of your own, or through `optimizers.minimize`."
        )

    def _quadratic(self, surface: Surface) -> Quadratic:
        raise NotImplementedError

    def minimize_closure(self, closure: Closure, weights: Sequence[Tensor]) -> Tensor:
        """Make one step on a `curvature.Surface`, and return the loss before it."""
        if not isinstance(closure, Surface):
            raise self._needs_the_loss()
        count = sum(map(Tensor.numel, weights))
        advice = "Freeze some layers, use 'adam' or `torch.optim.LBFGS`"
        curvature.require_room(type(self).__name__, count, self.max_weights, advice, matrices=3)
        update, start = self.kerasish_state.update_of(list(weights)), as_float64(flat(weights).detach())

        @torch.no_grad()
        def move(step: Tensor | None) -> None:
            values = (start if step is None else start + step).split([w.numel() for w in weights])
            for weight, value in zip(weights, values, strict=True):
                weight.copy_(value.view(weight.shape))
            if step is not None:
                update.constrain()

        def attempt(step: Tensor) -> Point:
            move(step)
            return closure.evaluate()

        step = None
        with torch.inference_mode(False), torch.enable_grad(), unfused(), contextlib.ExitStack() as stack:
            if count < FEW_WEIGHTS and closure.chunk == curvature.CHUNK:
                stack.enter_context(config.threads(1))
            model = self._quadratic(closure)
            if not model.loss.isfinite():
                return model.loss
            if not (model.gradient.isfinite().all() and model.matrix.isfinite().all()):
                raise FloatingPointError(
                    "The loss is finite, but there is NaN or infinity in its derivatives. "
                    "Start from other weights, or look for a root or a power of zero."
                )
            try:
                step = self._step_for(model, start, attempt)
            finally:
                move(step)
        self.kerasish_state.calls[0] += 1
        return model.loss

    def _step_for(self, model: Quadratic, start: Tensor, attempt: Callable[[Tensor], Point]) -> Tensor | None:
        """Return a step that lowers the loss, if there is one."""
        scales = (abs(float(model.loss)) or 1.0) / start.abs().clamp(min=1).square()
        damping = float(self.current_damping)
        while damping <= MOST_DAMPING:
            step, is_last = self._try(model, damping * scales, attempt)
            if step is not None or is_last:
                self.current_damping.assign(start.new_tensor(max(damping / LOWER, LEAST_DAMPING)))
                return step
            damping *= RAISE
        return None

    def _try(
        self, model: Quadratic, diagonal: Tensor, attempt: Callable[[Tensor], Point]
    ) -> tuple[Tensor | None, bool]:
        """Return this damping's step if it is good, and whether its gain is as small as rounding."""
        matrix = model.matrix.clone()
        matrix.diagonal().add_(diagonal)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            return None, False

        def downhill(gradient: Tensor) -> Tensor:
            return -torch.cholesky_solve(gradient[:, None], factor)[:, 0]

        loss, step = float(model.loss), self.kerasish_state.rate() * downhill(model.gradient)
        rounding = 4 * torch.finfo(model.loss.dtype).eps * abs(loss)
        point = attempt(step)
        reached = point.loss.item()
        if -float(model.gradient @ step) <= rounding:
            return step if reached <= loss + rounding else None, True
        if model.bend is not None and math.isfinite(reached):
            correction = downhill(model.bend(point))
            if not correction.square() @ diagonal <= LARGEST_CORRECTION**2 * (step.square() @ diagonal):
                return None, False
            if (corrected := attempt(step + correction).loss.item()) < reached:
                step, reached = step + correction, corrected
        return step if -math.inf < reached < loss else None, False


@registry.register("optimizers")
class Newton(SecondOrder):
    """Newton's method, with the exact Hessian H of each batch's loss: w -= learning_rate * H⁻¹ @ g.

    Args:
        learning_rate: The share of the step that is taken.
        damped: Add to H's diagonal where it is not positive definite or the step would raise the loss.
            The pure form takes every step, and can climb or end on a saddle.
        damping: What to try adding first. It adapts from step to step.
        max_weights: The most weights to take on: memory grows with their square, and time with their cube.
    """

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        damped: bool = True,
        damping: float = 1.0,
        max_weights: int = 5000,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, damping, max_weights, name)
        self.damped = arguments.one_of("damped", damped, (True, False))

    def _quadratic(self, surface: Surface) -> Quadratic:
        loss = surface.evaluate().loss
        gradient, hessian = curvature.gradient_and_hessian(loss, surface.weights, surface.chunk)
        return Quadratic(loss.detach(), as_float64(gradient), as_float64(hessian))

    def _step_for(self, model: Quadratic, start: Tensor, attempt: Callable[[Tensor], Point]) -> Tensor | None:
        if self.damped:
            step, is_last = self._try(model, torch.zeros_like(start), attempt)
            return step if step is not None or is_last else super()._step_for(model, start, attempt)
        if not model.gradient.any():
            return None
        step, failed = torch.linalg.solve_ex(model.matrix, -model.gradient)
        if failed:
            raise ValueError("The Hessian is singular, so there is no pure Newton step. Use `damped=True`.")
        return self.kerasish_state.rate() * step


@registry.register("optimizers")
class LevenbergMarquardt(SecondOrder):
    """Damped Gauss-Newton steps for squared errors e with Jacobian J: (JᵀJ + damping) @ step = -Jᵀe.

    Each step is corrected for the bend that it meets, which shortens the way along curved valleys. Penalties
    enter with their exact Hessian. Give `fit` all rows as one batch.

    Args:
        learning_rate: The share of the step that is taken.
        damping: Where the damping starts. It rises after a failed step and falls after a good one.
        max_weights: The most weights to take on. The Jacobian may hold ten times its square in numbers.
    """

    def _quadratic(self, surface: Surface) -> Quadratic:
        point, weights = surface.evaluate(), surface.weights
        stiffness, outputs = as_float64(surface.stiffness(point)), flat(point.outputs)
        gradient = as_float64(curvature.gradient(point.loss, weights))
        if (size := len(outputs) * len(gradient)) > 10 * self.max_weights**2:
            raise ValueError(
                f"The Jacobian of {len(outputs):,} errors for {len(gradient):,} weights would take "
                f"{curvature.memory(size)}. Use a smaller `batch_size`, or raise `max_weights`."
            )
        jacobian, before = as_float64(curvature.jacobian(outputs, weights, surface.chunk)), outputs.detach()
        weighted = jacobian.T * stiffness
        matrix = weighted @ jacobian
        penalty: Any = sum(penalty.sum() for penalty in point.penalties)
        if getattr(penalty, "requires_grad", False):
            matrix += off_mps(curvature.gradient_and_hessian(penalty, weights, surface.chunk)[1])
        start = as_float64(flat(weights).detach())

        def bend(reached: Point) -> Tensor:
            moved = as_float64(flat(weights).detach()) - start  # Rounding and constraints change a step.
            return weighted @ (off_mps(flat(reached.outputs).detach() - before) - jacobian @ moved)

        return Quadratic(point.loss.detach(), gradient, matrix, bend)

"""float16 on the host, where it is a storage type.

The tuned operations take float32, and pass anything else on to this class. It widens float16,
calls them again and rounds their results. What is cheap for each element has loops of its own.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from singa._core import float16
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kFloat16, kFloat32
from singa._runtime.cores import threads
from singa.backend.array import ArrayBackend
from singa.backend.base import in_step, with_dtype
from singa.backend.settings import Shape

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _is_half(x: object) -> bool:
    return isinstance(x, Raw) and x.dtype == kFloat16 and x.size > 0


def _widened(plain: _Method, *types: int | None, out: int | None = None) -> _Method:
    """The operation in float32, if its first argument is float16.

    `types` has, for each result, the place of the argument whose type it takes, or None to leave
    it as it is. By default there is one, like the first. `out` is the place of that argument.
    """

    def operation(backend: ArrayBackend, *arguments: Any, **keywords: Any) -> Any:
        if not _is_half(arguments[0]):
            return plain(backend, *arguments, **keywords)
        wide = [x.AsType(kFloat32) if _is_half(x) else x for x in arguments[:out]]
        results = getattr(backend, plain.__name__)(*wide, **keywords)
        if types:
            return tuple(
                y if y is None or like is None else with_dtype(y, arguments[like].dtype)
                for y, like in zip(results, types, strict=True)
            )
        target = arguments[out] if out is not None and out < len(arguments) else None
        if target is None or not target.is_like(results, kFloat16):
            return results.AsType(kFloat16)
        backend.copy(target, results)
        return target

    return cast(_Method, operation)


class Float16(ArrayBackend):
    def copy(self, target: Raw, source: Raw) -> None:
        converts = {target.dtype, source.dtype} == {kFloat16, kFloat32}
        if converts and source.is_like(target, source.dtype):
            float16.convert(source, target, threads())
        else:
            super().copy(target, source)

    def binary(
        self, name: str, left: Raw | float, right: Raw | float, dims: Shape, out: Raw | None
    ) -> Raw:
        tensors = [each for each in (left, right) if isinstance(each, Raw)]
        if name in float16.OPERATIONS and all(map(_is_half, tensors)) and tensors[0].dims == dims:
            out = out or tensors[0].empty_like()
            if in_step(out, tensors[0]) and in_step(out, tensors[-1]):
                float16.combine(name, left, right, out, threads())
                return out
        return super().binary(name, left, right, dims, out)

    def relu(self, x: Raw) -> Raw:
        if not _is_half(x):
            return super().relu(x)
        float16.combine("relu", x, 0, y := x.empty_like(), threads())
        return y

    def relu_grad(self, dy: Raw, y: Raw) -> Raw:
        if not (_is_half(dy) and _is_half(y)):
            return super().relu_grad(dy, y)
        float16.combine("relu_grad", dy.with_strides(y.strides), y, dx := y.empty_like(), threads())
        return dx

    def pointwise(self, name: str, x: Raw, settings: tuple[float, ...] = ()) -> Raw:
        if not _is_half(x):
            return super().pointwise(name, x, settings)
        return self.pointwise(name, x.AsType(kFloat32), settings).AsType(kFloat16)

    def pointwise_grad(self, name: str, dy: Raw, at: Raw, settings: tuple[float, ...] = ()) -> Raw:
        if not (_is_half(dy) and _is_half(at)):
            return super().pointwise_grad(name, dy, at, settings)
        dx = self.pointwise_grad(name, dy.AsType(kFloat32), at.AsType(kFloat32), settings)
        return dx.AsType(kFloat16)

    matmul = _widened(ArrayBackend.matmul, out=2)
    add_bias = _widened(ArrayBackend.add_bias)
    channel_sum = _widened(ArrayBackend.channel_sum, out=1)
    embedding_grad = _widened(ArrayBackend.embedding_grad, out=3)

    conv2d = _widened(ArrayBackend.conv2d)
    conv2d_input_grad = _widened(ArrayBackend.conv2d_input_grad)
    conv2d_weight_grad = _widened(ArrayBackend.conv2d_weight_grad, out=4)
    max_pool = _widened(ArrayBackend.max_pool, 0, None)
    max_pool_grad = _widened(ArrayBackend.max_pool_grad)
    avg_pool = _widened(ArrayBackend.avg_pool)
    avg_pool_grad = _widened(ArrayBackend.avg_pool_grad)

    channel_moments = _widened(ArrayBackend.channel_moments, None, None)
    batch_norm = _widened(ArrayBackend.batch_norm)
    batch_norm_grad = _widened(ArrayBackend.batch_norm_grad, 1, 4, 4, out=6)
    layer_norm = _widened(ArrayBackend.layer_norm, 0, None, None)
    layer_norm_grad = _widened(ArrayBackend.layer_norm_grad, 1, 4, 4, out=5)
    group_norm = _widened(ArrayBackend.group_norm, 0, None, None)
    group_norm_grad = _widened(ArrayBackend.group_norm_grad, 1, 5, 5, out=6)

    attention = _widened(ArrayBackend.attention, 0, None)
    attention_grad = _widened(ArrayBackend.attention_grad, 1, 1, 1, None)
    rotate = _widened(ArrayBackend.rotate)

    softmax = _widened(ArrayBackend.softmax)
    softmax_grad = _widened(ArrayBackend.softmax_grad)
    softmax_cross_entropy = _widened(ArrayBackend.softmax_cross_entropy, 0, 0)
    weighted_softmax_cross_entropy = _widened(ArrayBackend.weighted_softmax_cross_entropy, 0, 0)

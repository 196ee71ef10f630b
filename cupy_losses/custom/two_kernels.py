"""An op with gradients from a user's own forward and backward kernels."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from ..engine import checks
from ..interop.op import OPS, Call, Op
from ..interop.spec import Spec
from .defined import DefinedOp, digest, named_tuple
from .definition import Definition, LaunchRule, ShapeRule
from .kernel import Kernel
from .plan import plan_kernels


def define_op(
    forward: Kernel,
    backward: Kernel,
    *,
    inputs: Mapping[str, str],
    output: ShapeRule,
    saved: Mapping[str, ShapeRule] | None = None,
    params: Mapping[str, float] | None = None,
    forward_launch: LaunchRule | None = None,
    backward_launch: LaunchRule | None = None,
) -> DefinedOp:
    """Makes a function with gradients, for `vjp`, autograd and torch.compile, from two kernels.

    The kernels get their arguments by name. Both may take the inputs, the saved arrays, the sizes
    and the params. `forward` also takes `out`. `backward` takes `grad_out`, and `grad_x` for each
    input x that has a gradient. All arrays are C-contiguous, and those to write start as zeros.

    Args:
        forward: The kernel that writes `out` and the saved arrays.
        backward: The kernel that writes the gradients.
        inputs: Each input's name with its shape, such as "n k". Equal names must have equal sizes.
            One name may be starred, as in "*n k", for any number of dimensions; a kernel gets their
            product.
        output: The result's shape in those names, or a function that takes the sizes by keyword.
        saved: Arrays that forward writes for backward, with their shapes.
        params: Numbers that a call can give by keyword, with their defaults.
        forward_launch: A function that takes the sizes by keyword and returns a number of threads,
            `(grid, block)` or `(grid, block, shared_mem)`. By default there is a thread for each
            element of `out`.
        backward_launch: Likewise. By default there is a thread for each element of the largest of
            `grad_out` and the gradients.

    >>> import numpy as np, cupy_losses as cl
    >>> source = '''
    ... #define EACH int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)
    ... template <class T> __global__ void cube(const T* x, T* out, int n) {
    ...   EACH out[i] = x[i] * x[i] * x[i];
    ... }
    ... template <class T> __global__ void slope(const T* x, const T* grad_out, T* grad_x, int n) {
    ...   EACH grad_x[i] = 3 * x[i] * x[i] * grad_out[i];
    ... }'''
    >>> kernels = cl.Kernel(source, "cube"), cl.Kernel(source, "slope")
    >>> cube = cl.define_op(*kernels, inputs={"x": "*n"}, output="*n")
    >>> out, pullback = cl.vjp(cube, np.array([1.0, 2.0]))
    >>> out, pullback(1.0)
    (array([1., 8.]), (array([ 3., 12.]),))
    """
    rules = {"forward_launch": forward_launch, "backward_launch": backward_launch}
    for name, value, kind, wanted in (
        *(
            (name, k, Kernel, "a Kernel")
            for name, k in (("forward", forward), ("backward", backward))
        ),
        ("inputs", inputs, Mapping, "a mapping from names to shapes"),
        ("saved", saved or {}, Mapping, "a mapping from names to shapes"),
        ("params", params or {}, Mapping, "a mapping from names to numbers"),
    ):
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {wanted}, but is {value!r}")
    for name, rule in rules.items():
        if rule is not None and not callable(rule):
            raise TypeError(f"{name} must be a function of the sizes, but is {rule!r}")
    arrays = {**(saved or {}), "out": output}
    definition = Definition(
        forward, backward, dict(inputs), arrays, dict(params or {}), forward_launch, backward_launch
    )
    definition.check()
    # A function's behaviour cannot be told from its text.
    has_functions = any(callable(rule) for rule in (*arrays.values(), *rules.values()))
    identity = digest(
        forward.key, backward.key, inputs, arrays, params, has_functions and uuid.uuid4()
    )
    names, keywords = tuple(inputs), tuple(definition.params)
    Op(
        forward.name,
        named_tuple(dict.fromkeys(names, Spec)),
        named_tuple(dict.fromkeys(keywords, Annotated[float, checks.plain_number])),
        definition.describe,
        partial(plan_kernels, definition),
        identity=identity,
    )
    op = OPS[forward.name + identity]  # equal definitions share one, and so its plans

    def to_call(values: dict[str, Any]) -> Call:
        return op, tuple([values[n] for n in names]), tuple([values[n] for n in keywords]), False

    again = partial(
        define_op,
        forward,
        backward,
        inputs=inputs,
        output=output,
        saved=saved,
        params=params,
        **rules,
    )
    return DefinedOp(op, names, definition.params, to_call, again)

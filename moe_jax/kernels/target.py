"""Refuses, with advice, to compile a kernel for a platform that it cannot run on."""

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def only_on(platform: str, x: jax.Array, message: str, exports: bool) -> jax.Array:
    """Returns x. Lowering that for another platform, or for export unless `exports`, fails."""
    return _only_on_p.bind(x, platform=platform, message=message, exports=exports)


def _check(
    context: mlir.LoweringRuleContext, x: object, *, platform: str, message: str, exports: bool
) -> list:
    module = context.module_context
    is_export = module.lowering_parameters.for_export
    if tuple(module.platforms) != (platform,) or (is_export and not exports):
        raise NotImplementedError(message)
    return [x]


# A primitive, because only a lowering rule learns where a program is going.
_only_on_p = Primitive("only_on")
_only_on_p.def_impl(lambda x, **_: x)
_only_on_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_only_on_p, _check)
batching.defvectorized(_only_on_p)

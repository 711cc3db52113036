"""How the loops that BLAS cannot express are compiled, and three instructions that Numba lacks.

A user waits for each kernel once. Numba compiles every NumPy function that a kernel calls, even `np.zeros`, so the
kernels of a usual fit are plain loops, which leave such calls to their callers.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from filelock import FileLock
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic, register_jitable

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba notices a change only in a kernel's own file, though what it calls and reads is compiled into it."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        ingredients = Path(__file__).read_bytes(), *_ingredients(self._py_func, set())
        return super()._index_key(signature, codegen), sha256(b"".join(ingredients)).hexdigest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Compiled code needs only Numba's runtime. Numba would first load the whole compiler."""
        rtsys.initialize(context)
        with suppress(OSError), self._locked():
            return self._load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError), self._locked():  # a full disk costs only time
            super().save_overload(signature, compiled)

    def _locked(self) -> FileLock:
        """Numba writes an index and then the code, so processes that share a cache could get each other's code."""
        return FileLock(Path(self.cache_path, f"{self._impl.filename_base}.lock"), timeout=10)


def _ingredients(value: Any, seen: set[FunctionType]) -> Iterator[bytes]:
    """The source files of a function and of all ours that it calls, and the values of the constants that they read."""
    value = getattr(value, "py_func", value) if callable(value) else value
    if isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, tuple):
        for item in value:
            yield from _ingredients(item, seen)
    elif isinstance(value, int | float | str | np.generic):
        yield repr(value).encode()
    elif isinstance(value, FunctionType) and value.__module__.startswith("linfold.") and value not in seen:
        seen.add(value)
        yield Path(inspect.getfile(value)).read_bytes()
        names = set(_names(value.__code__))
        for name in sorted(names & value.__globals__.keys()):
            found = value.__globals__[name]
            is_ours = isinstance(found, ModuleType) and found.__name__.startswith("linfold.")
            for used in (
                [vars(found)[attribute] for attribute in sorted(names & vars(found).keys())] if is_ours else [found]
            ):
                yield from _ingredients(used, seen)
        for cell in value.__closure__ or ():
            yield from _ingredients(cell.cell_contents, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _compiled[F: Callable[..., Any]](function: F, **options: Any) -> F:
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # no folder can be written, so each process compiles for itself
        dispatcher._cache = _Cache(function)
    return cast(F, dispatcher)


def awaits_caching(kernel: Any) -> bool:
    """Whether a kernel has a cache on disk, with nothing in it yet."""
    return isinstance(kernel._cache, _Cache) and not kernel._cache._cache_file._load_index()


def strict_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile with IEEE arithmetic exactly as written."""
    return _compiled(function)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile with fused multiply-adds and reordered sums, which vectorise. NaN and infinity survive."""
    return _compiled(function, fastmath={"contract", "reassoc", "nsz"})


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Compile a scalar helper into its callers' loops, keeping the order of its operations."""
    return _compiled(function, fastmath={"contract"}, forceinline=True)


def elementwise[F: Callable[..., Any]](function: F) -> F:
    """Leave a formula as it is for NumPy's arrays, and let kernels apply it to scalars."""
    return cast(F, register_jitable(error_model="numpy", forceinline=True)(function))


@intrinsic  # type: ignore[untyped-decorator]
def fused_multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c, rounded once."""
    return a(a, b, c), lambda context, builder, signature, arguments: builder.fma(*arguments)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading a cache line. It is only a hint, so any address will do."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, (read, keep, data) = builder.inttoptr(arguments[0], cgutils.voidptr_t), map(cgutils.int32_t, (0, 3, 1))
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [pointer.type, *[cgutils.int32_t] * 3])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind), [pointer, read, keep, data]
        )

    return numba.void(address), emit


@intrinsic  # type: ignore[untyped-decorator]
def add_lanes(typing_context: Any, out: Any, at: Any, values: Any, start: Any, factor: Any, lanes: Any) -> Any:
    """out[at : at + m] += factor × values[start : start + m] as one vector, where m is the length of the tuple `lanes`.

    The arrays are contiguous floats. Numba would not vectorise so short a loop.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = cgutils.ir.VectorType(cgutils.ir.DoubleType(), len(lanes))

        def pointer(place: int) -> Any:
            data = context.make_array(signature.args[place])(context, builder, arguments[place]).data
            return builder.bitcast(builder.gep(data, [arguments[place + 1]]), vector.as_pointer())

        factors = vector(cgutils.ir.Undefined)
        for lane in range(len(lanes)):
            factors = builder.insert_element(factors, arguments[4], cgutils.int32_t(lane))
        product = builder.fmul(factors, builder.load(pointer(2), align=8, typ=vector))
        builder.store(builder.fadd(builder.load(pointer(0), align=8, typ=vector), product), pointer(0), align=8)

    return numba.void(out, at, values, start, numba.float64, lanes), emit

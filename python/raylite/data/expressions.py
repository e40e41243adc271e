"""Computations on columns, for `Dataset.with_column` and `Dataset.filter`.

An expression is an immutable tree, which `_evaluate` computes on one block. Arithmetic follows
Python, nulls follow SQL, and an integer that overflows is an error.
"""

from __future__ import annotations

import ast
import functools
import operator
import os
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylite.data import _columns, _kernels, _tables
from raylite.data._kernels import Kernel, Values
from raylite.data._namespaces import Namespace
from raylite.data.datatype import DataType

__all__ = ["Expr", "col", "lit", "pyarrow_udf", "star", "udf"]

_COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_CONNECTIVES = {"&": "and_kleene", "|": "or_kleene", "~": "invert"}
_OPERATORS: dict[str, Kernel] = {
    **{symbol: _kernels.comparison(name) for symbol, name in _COMPARISONS.items()},
    **{symbol: _kernels.logic(name) for symbol, name in _CONNECTIVES.items()},
    "+": _kernels.add,
    "-": _kernels.arithmetic("subtract_checked"),
    "*": _kernels.arithmetic("multiply_checked"),
    "**": _kernels.arithmetic("power_checked"),
    "/": _kernels.divide,
    "//": _kernels.floor_divide,
    "%": _kernels.modulo,
}


def _operator(symbol: str) -> Callable[[Expr, Any], Expr]:
    return lambda self, other: _Operator(symbol, self, _as_expr(other))


def _reflected(symbol: str) -> Callable[[Expr, Any], Expr]:
    return lambda self, other: _Operator(symbol, _as_expr(other), self)


def _method(label: str, function: str | None = None) -> Callable[[Expr], Expr]:
    return lambda self: self._apply(label, function or label)


class Expr:
    """A value for each row. `col` and `lit` make the first, and operators and methods the rest."""

    _operands: tuple[Expr, ...] = ()
    __array_ufunc__ = None  # NumPy's numbers then leave `number * expression` to this class.

    @property
    def name(self) -> str | None:
        """The name of a column or an alias, and None for anything else."""
        return None

    def alias(self, name: str) -> Expr:
        """Give the result a name."""
        return _Alias(self, _checked_name(name))

    def cast(self, target_type: Any, *, safe: bool = True) -> Expr:
        """Convert to a `DataType` or an Arrow type. Without `safe`, fractions are cut off."""
        kind = _as_data_type(target_type).to_arrow_dtype()
        return _Method(self, "cast", _kernels.cast, (kind,), {"safe": safe})

    def is_in(self, values: Iterable[Any] | Expr) -> Expr:
        """Test for any of some constants. Null is among them only if they include None."""
        given = values.value if isinstance(values, _Literal) else values
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise TypeError(f"is_in takes a list of constants, not {values!r}.")
        is_array = isinstance(given, pa.Array | pa.ChunkedArray | np.ndarray)
        return self._apply("is_in", _kernels.is_in, pa.array(given if is_array else list(given)))

    def not_in(self, values: Iterable[Any] | Expr) -> Expr:
        return ~self.is_in(values)

    def round(self, ndigits: int = 0) -> Expr:
        """Round to the nearest, and a half to the even neighbour."""
        return self._apply("round", "round", ndigits)

    def power(self, exponent: Any) -> Expr:
        return _Operator("**", self, _as_expr(exponent))

    def to_pyarrow(self) -> pc.Expression:
        """Return the same filter for `pyarrow.dataset`.

        It never keeps other rows, but Arrow refuses it if a constant's type cannot hold a column.

        Raises:
            TypeError: Unless this compares columns and constants, or tests them with `is_null` or
                `is_in`, joined by `&`, `|` and `~`. Arrow's arithmetic differs from this one.
        """
        raise TypeError(f"{self!r} has no exact equivalent in pyarrow. Give it to Dataset.filter.")

    __add__, __radd__ = _operator("+"), _reflected("+")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __mul__, __rmul__ = _operator("*"), _reflected("*")
    __truediv__, __rtruediv__ = _operator("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _operator("//"), _reflected("//")
    __mod__, __rmod__ = _operator("%"), _reflected("%")
    __pow__, __rpow__ = _operator("**"), _reflected("**")
    __and__, __rand__ = _operator("&"), _reflected("&")
    __or__, __ror__ = _operator("|"), _reflected("|")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]
    __hash__ = object.__hash__
    abs = __abs__ = _method("abs", "abs_checked")
    negate = __neg__ = _method("negate", "negate_checked")
    sign, ceil, floor, trunc = _method("sign"), _method("ceil"), _method("floor"), _method("trunc")
    exp, ln, log2, log10 = _method("exp"), _method("ln"), _method("log2"), _method("log10")
    sin, cos, tan = _method("sin"), _method("cos"), _method("tan")
    asin, acos, atan = _method("asin"), _method("acos"), _method("atan")
    is_nan, is_inf, is_finite = _method("is_nan"), _method("is_inf"), _method("is_finite")
    is_null, is_not_null = _method("is_null"), _method("is_not_null", "is_valid")

    def __invert__(self) -> Expr:
        return _Operator("~", self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has a value for each row, so `and`, `or`, `not`, `in`, `if` and chained "
            "comparisons cannot use it. Write &, | and ~, with each comparison in parentheses: "
            "(col('a') > 1) & (col('a') < 5)."
        )

    def _evaluate(self, table: pa.Table) -> pa.ChunkedArray | pa.Array:
        """Return the value for each of the table's rows."""
        return _for_each_row(self._compute(table), table)

    def _columns(self) -> frozenset[str] | None:
        """Return the columns that this reads, or None for all."""
        names: frozenset[str] = frozenset()
        for operand in self._operands:
            if (more := operand._columns()) is None:
                return None
            names |= more
        return names

    def _compute(self, table: pa.Table) -> Values:
        """As `_evaluate`, but a constant stays a scalar."""
        raise NotImplementedError

    def _apply(self, label: str, kernel: str | Kernel, /, *args: Any, **kwargs: Any) -> Expr:
        if any(isinstance(each, Expr) for each in (*args, *kwargs.values())):
            raise TypeError(f".{label}() takes constants, not expressions. Use a udf for those.")
        return _Method(self, label, kernel, args, kwargs)

    @property
    def arr(self) -> Namespace[Expr]:
        return Namespace("arr", self._apply)

    @property
    def dt(self) -> Namespace[Expr]:
        return Namespace("dt", self._apply)

    @property
    def list(self) -> Namespace[Expr]:
        return Namespace("list", self._apply)

    @property
    def map(self) -> Namespace[Expr]:
        return Namespace("map", self._apply)

    @property
    def struct(self) -> Namespace[Expr]:
        return Namespace("struct", self._apply)

    @property
    def str(self) -> Namespace[Expr]:
        return Namespace("str", self._apply)


def col(name: str) -> Expr:
    """Return the column of this name."""
    return _Column(_checked_name(name))


def lit(value: Any) -> Expr:
    """Return the same value for each row."""
    if isinstance(value, Expr):
        raise TypeError(f"lit takes a constant, and {value!r} is an expression already.")
    return _Literal(value)


def star() -> Expr:
    """Return all the columns, as one struct for each row."""
    return _Star()


def udf(return_dtype: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function or a callable class, so that calling it makes an expression.

    It gets Arrow arrays for expressions, and constants as they are. It returns an Arrow or NumPy
    array or a pandas Series, which is cast to `return_dtype` unless that is a Python class. A class
    is constructed once in each worker.
    """
    if callable(return_dtype) and not isinstance(return_dtype, type):
        raise TypeError("udf needs the result's type: @udf(return_dtype=DataType.int64()).")
    dtype = _as_data_type(return_dtype)
    kind = None if dtype.is_python_type() else dtype._to_arrow_or_none()

    def decorate(target: Callable[..., Any]) -> Callable[..., Any]:
        label = getattr(target, "__name__", type(target).__name__)

        def calling(function: Callable[..., Any]) -> Callable[..., Expr]:
            return lambda *args, **kwargs: _Udf(label, function, kind, args, kwargs)

        def construct(*args: Any, **kwargs: Any) -> Callable[..., Expr]:
            return calling(_LazyInstance(functools.partial(target, *args, **kwargs)))

        wrapper = construct if isinstance(target, type) else calling(target)
        return functools.wraps(target, updated=())(wrapper)

    return decorate


pyarrow_udf = udf


class _Column(Expr):
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"col({self._name!r})"

    @property
    def name(self) -> str:
        return self._name

    def _columns(self) -> frozenset[str]:
        return frozenset([self._name])

    def _compute(self, table: pa.Table) -> Values:
        return _tables.column(table, self._name)

    def to_pyarrow(self) -> pc.Expression:
        return pc.field((self._name,))  # As a string, a name that begins with a dot is a path.


class _Literal(Expr):
    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"lit({_shown(self.value)})"

    def _compute(self, table: pa.Table) -> Values:
        value = self.value
        if isinstance(value, pa.Scalar):
            return value
        if isinstance(value, int) and 2**63 <= value < 2**64:
            return pa.scalar(value, pa.uint64())
        if isinstance(value, int | float | str | bytes | None):
            return pa.scalar(value)
        return _columns.from_values([value])[0]

    def to_pyarrow(self) -> pc.Expression:
        return pc.scalar(self._compute(None))


class _Star(Expr):
    def __repr__(self) -> str:
        return "star()"

    def _columns(self) -> None:
        return None

    def _compute(self, table: pa.Table) -> Values:
        chunks = [batch.to_struct_array() for batch in table.to_batches()]
        return pa.chunked_array(chunks, pa.struct(table.schema))


class _Alias(Expr):
    def __init__(self, operand: Expr, name: str) -> None:
        self._operands = (operand,)
        self._name = name

    def __repr__(self) -> str:
        return f"{self._operands[0]!r}.alias({self._name!r})"

    @property
    def name(self) -> str:
        return self._name

    def _compute(self, table: pa.Table) -> Values:
        return self._operands[0]._compute(table)

    def to_pyarrow(self) -> pc.Expression:
        return self._operands[0].to_pyarrow()


class _Call(Expr):
    def _call(self, *operands: Values) -> Values:
        raise NotImplementedError

    def _compute(self, table: pa.Table) -> Values:
        values = [operand._compute(table) for operand in self._operands]
        if all(isinstance(each, pa.Scalar) for each in values):
            values[0] = _for_each_row(values[0], table)
        try:
            return self._call(*map(_kernels.plain, values))
        except (ArithmeticError, NotImplementedError, TypeError, ValueError) as error:
            kinds = " and ".join(str(each.type) for each in values)
            message = f"Cannot compute {self!r} on {kinds}: {str(error).rstrip('.')}."
            if isinstance(error, NotImplementedError):
                if any(each.type == pa.null() for each in values):
                    return pa.nulls(len(table))  # A block's column of only None has no type.
                raise TypeError(f"{message} Convert the values with .cast().") from None
            if "overflow" in str(error):
                raise OverflowError(f"{message} First .cast() to a wider type.") from None
            if isinstance(error, ZeroDivisionError):
                raise ZeroDivisionError(message) from None
            raise (TypeError if isinstance(error, TypeError) else ValueError)(message) from None


class _Operator(_Call):
    def __init__(self, symbol: str, *operands: Expr) -> None:
        self._symbol = symbol
        self._operands = operands

    def __repr__(self) -> str:
        parts = [_shown(x.value) if isinstance(x, _Literal) else repr(x) for x in self._operands]
        return f"~{parts[0]}" if self._symbol == "~" else f"({f' {self._symbol} '.join(parts)})"

    def _call(self, *operands: Values) -> Values:
        return _OPERATORS[self._symbol](*operands)

    def to_pyarrow(self) -> pc.Expression:
        if (function := (_COMPARISONS | _CONNECTIVES).get(self._symbol)) is None:
            return super().to_pyarrow()
        return getattr(pc, function)(*(each.to_pyarrow() for each in self._operands))


class _Method(_Call):
    def __init__(
        self,
        operand: Expr,
        label: str,
        kernel: str | Kernel,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._operands = (operand,)
        self._label = label
        self._kernel = kernel
        self._args = args
        self._kwargs = kwargs

    def __repr__(self) -> str:
        return f"{self._operands[0]!r}.{_shown_call(self._label, self._args, self._kwargs)}"

    def _call(self, *operands: Values) -> Values:
        kernel = getattr(pc, self._kernel) if isinstance(self._kernel, str) else self._kernel
        return kernel(*operands, *self._args, **self._kwargs)

    def to_pyarrow(self) -> pc.Expression:
        if self._label in ("is_null", "is_not_null"):
            return self._call(self._operands[0].to_pyarrow())
        # Arrow would round floats among the choices to the type of the column.
        if self._label == "is_in" and self._args[0].type in (pa.int64(), pa.string()):
            return self._operands[0].to_pyarrow().isin(self._args[0])
        return super().to_pyarrow()


class _Udf(Expr):
    def __init__(
        self,
        label: str,
        function: Callable[..., Any],
        kind: pa.DataType | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._operands = tuple(x for x in (*args, *kwargs.values()) if isinstance(x, Expr))
        self._label = label
        self._function = function
        self._kind = kind
        self._args = args
        self._kwargs = kwargs

    def __repr__(self) -> str:
        return _shown_call(self._label, self._args, self._kwargs)

    def _compute(self, table: pa.Table) -> Values:
        def value(argument: Any) -> Any:
            if isinstance(argument, _Literal):
                return argument.value
            return argument._evaluate(table) if isinstance(argument, Expr) else argument

        kwargs = {name: value(argument) for name, argument in self._kwargs.items()}
        result = self._function(*map(value, self._args), **kwargs)
        if not isinstance(result, pa.Array | pa.ChunkedArray):
            if not isinstance(result, list) and not getattr(result, "ndim", 0):
                raise TypeError(
                    f"{self!r} returned {_shown(result)}. A udf gets whole columns, and returns an "
                    "Arrow or NumPy array or a pandas Series, with a value for each row."
                )
            result = _columns.from_values(result)
        if len(result) != len(table):
            raise ValueError(f"{self!r} returned {len(result)} values for {len(table)} rows.")
        if self._kind is None or result.type == self._kind:
            return result
        try:
            return _kernels.cast(_kernels.plain(result), self._kind, safe=True)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise TypeError(
                f"{self!r} returned {result.type}, which does not fit its return_dtype, "
                f"{self._kind}: {error}"
            ) from None


class _LazyInstance:
    """A udf's class and its arguments. A worker's copies of this share one instance."""

    def __init__(self, construct: Callable[[], Any], token: bytes | None = None) -> None:
        self._construct = construct
        self._token = token or os.urandom(16)
        self._slot: list[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyInstance, (self._construct, self._token)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._slot = self._slot or _instance_slot(self._token)
        if not self._slot:
            self._slot.append(self._construct())
        return self._slot[0](*args, **kwargs)


# Workers outlive datasets, and an instance may hold a model, so only the latest are kept.
@functools.lru_cache(maxsize=4)
def _instance_slot(token: bytes) -> list[Any]:
    return []


def _as_expr(value: Any) -> Expr:
    return value if isinstance(value, Expr) else _Literal(value)


def _as_data_type(value: Any) -> DataType:
    return value if isinstance(value, DataType) else DataType(value)


def _checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A column's name is a string, not {name!r}.")
    return name


def _for_each_row(values: Values, table: pa.Table) -> Values:
    if not isinstance(values, pa.Scalar):
        return values
    if isinstance(values, pa.ExtensionScalar):
        return values.type.wrap_array(_for_each_row(values.value, table))
    return pa.repeat(values, len(table)) if len(table) else pa.nulls(0, values.type)


def _shown(value: Any) -> str:
    if isinstance(value, Expr | pa.DataType):
        return str(value)
    return reprlib.repr(value[:7].to_pylist() if isinstance(value, pa.Array) else value)


def _shown_call(label: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    named = (f"{name}={_shown(value)}" for name, value in kwargs.items())
    return f"{label}({', '.join([*map(_shown, args), *named])})"


_SYNTAX: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.And: operator.and_,
    ast.BitAnd: operator.and_,
    ast.Or: operator.or_,
    ast.BitOr: operator.or_,
    ast.Not: operator.invert,
    ast.Invert: operator.invert,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: Expr.is_in,
    ast.NotIn: Expr.not_in,
}
_FUNCTIONS: dict[tuple[str, int], Callable[..., Expr]] = {
    ("is_in", 2): Expr.is_in,
    ("is_nan", 1): Expr.is_nan,
    ("is_not_null", 1): Expr.is_not_null,
    ("is_null", 1): Expr.is_null,
    ("is_valid", 1): Expr.is_not_null,
}


def _parse(text: str) -> Expr:
    """Read a filter in Python's syntax, such as "a > 1 and b in ['x']". Nothing is executed."""
    try:
        return _from_syntax(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error).rstrip(".")
        raise ValueError(
            f"Cannot read the expression {text!r}: {cause}. Write it like "
            "\"a > 1 and b in ['x', 'y'] and not is_null(c)\", or build it with col()."
        ) from None


def _from_syntax(node: ast.expr) -> Expr:
    match node:
        case ast.Name(name):
            return col(name)
        case ast.Attribute(owner, name) if (prefix := _from_syntax(owner).name) is not None:
            return col(f"{prefix}.{name}")
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return lit(ast.literal_eval(node))
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            parsed = [_from_syntax(item) for item in items]
            if all(isinstance(item, _Literal) for item in parsed):
                return lit([ast.literal_eval(item) for item in items])
        case ast.UnaryOp(op, operand) if type(op) in _SYNTAX:
            return _as_expr(_SYNTAX[type(op)](_from_syntax(operand)))
        case ast.BinOp(left, op, right) if type(op) in _SYNTAX:
            return _as_expr(_SYNTAX[type(op)](_from_syntax(left), _from_syntax(right)))
        case ast.BoolOp(op, values):
            return functools.reduce(_SYNTAX[type(op)], map(_from_syntax, values))
        case ast.Compare(left, [ast.Is() | ast.Eq()], [ast.Constant(None)]):
            return _from_syntax(left).is_null()
        case ast.Compare(left, [ast.IsNot() | ast.NotEq()], [ast.Constant(None)]):
            return _from_syntax(left).is_not_null()
        case ast.Compare(left, ops, rights) if all(type(op) in _SYNTAX for op in ops):
            sides = [left, *rights]
            if any(isinstance(getattr(x, "op", None), ast.BitAnd | ast.BitOr) for x in sides):
                raise ValueError("& and | bind more tightly than comparisons, unlike `and`, `or`")
            terms = [_from_syntax(side) for side in sides]
            tests = (_SYNTAX[type(op)](*terms[i : i + 2]) for i, op in enumerate(ops))
            return _as_expr(functools.reduce(operator.and_, tests))
        case ast.Call(ast.Name(name), args, []) if (name, len(args)) in _FUNCTIONS:
            return _FUNCTIONS[name, len(args)](*map(_from_syntax, args))
    raise ValueError(f"`{ast.unparse(node)}` is not supported")

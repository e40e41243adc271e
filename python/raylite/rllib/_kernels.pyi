from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

def forward(
    layers: list[_Array], inputs: _Array, activation: str
) -> tuple[_Array, list[_Array]]: ...
def backward(
    layers: list[_Array],
    kept: list[_Array],
    delta: _Array,
    activation: str,
    gradient: _Array | None,
) -> _Array: ...
def adam_step(
    weights: _Array,
    gradient: _Array,
    mean: _Array,
    square: _Array,
    scale: float,
    rate: float,
    epsilon: float,
) -> None: ...
def accumulate(sums: _Array, carried: _Array) -> None: ...

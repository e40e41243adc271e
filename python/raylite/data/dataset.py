"""`Dataset`, and its methods that make other datasets. Those that run it are in `_consuming`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any, NoReturn

from raylite._base.validators import flag, ignored, nonempty_text, refused, require, show
from raylite.data import _exchange, _functions, _join, _keys, _layout, _steps, _tables, expressions
from raylite.data._absent import absent
from raylite.data._compute import check_count, placement
from raylite.data._consuming import Consuming, column_names
from raylite.data._consuming import Schema as Schema
from raylite.data._pieces import Piece, divided, even_counts, rows_of
from raylite.data._plan import Blocks, Combine, Limit, Map, Node
from raylite.data._task import Step
from raylite.data.expressions import Expr
from raylite.data.grouped_data import GroupedData
from raylite.data.iterator import DataIterator, split

__all__ = ["Dataset", "MaterializedDataset", "Schema"]

_AUTO_BATCH_ROWS = 1024
_no_locality = ignored("a block goes to whichever node reads it")


def _seed(seed: int | None) -> int | None:
    return None if seed is None else check_count("seed", seed, 0)


def _partition_count(count: int | None) -> int | None:
    return None if count is None else check_count("num_partitions", count)


class Dataset(Consuming):
    """A plan for rows, which runs anew each time that it is consumed. Rows keep their order."""

    def _derive(self, node: Node) -> Dataset:
        derived = Dataset(node, self._context)
        derived._name = self._name
        return derived

    def _holding(self, pieces: list[Piece]) -> MaterializedDataset:
        held = MaterializedDataset(Blocks("Materialized", pieces), self._context)
        held._name, held._progress = self._name, self.stats()
        return held

    def _then(self, step: Step, **options: Any) -> Dataset:
        return self._derive(Map(self._node, step, placement(**options)))

    def _calling(
        self, operator: str, fn: Any, options: dict[str, Any], step: Callable[..., Step], *more: Any
    ) -> Dataset:
        function, where = _functions.parse(operator, fn, options)
        return self._derive(Map(self._node, step(function, *more), where))

    def __repr__(self) -> str:
        """Show the plan, with the rows and columns where they are known without a run."""
        rows, schema = self._node.known_rows(self._context), self.schema(fetch_if_missing=False)
        facts = [f"num_rows={rows}"] * (rows is not None)
        if schema is not None:
            columns = (
                f"{name}: {kind}" for name, kind in zip(schema.names, schema.types, strict=True)
            )
            facts.append(f"schema={{{', '.join(columns)}}}")
        heading = f"{type(self).__name__}({', '.join(facts) or 'not yet run'})"
        return "\n".join(
            [heading, *([] if isinstance(self._node, Blocks) else self._node.describe())]
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise absent("'Dataset' object", name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> NoReturn:
        raise AttributeError("A Dataset has no len(), which might have to run it. Use count().")

    def __iter__(self) -> NoReturn:
        raise TypeError("A Dataset is not iterable. Use its iter_rows() or iter_batches().")

    def map(self, fn: Any, **options: Any) -> Dataset:
        """Replace each row, a dict, by what `fn` returns for it.

        A function runs in tasks. A class runs on a pool of actors, which each make one instance.

        Args:
            options: `fn_args`, `fn_kwargs`, `fn_constructor_args` and `fn_constructor_kwargs`;
                `compute` or `concurrency`; and those of a task or actor, such as `num_gpus`.
        """
        return self._calling("Map", fn, options, _functions.row_step, False)

    def flat_map(self, fn: Any, **options: Any) -> Dataset:
        """Like `map`, but `fn` returns or yields any number of rows."""
        return self._calling("FlatMap", fn, options, _functions.row_step, True)

    def map_batches(
        self,
        fn: Any,
        *,
        batch_size: int | str | None = None,
        batch_format: str | None = "default",
        zero_copy_batch: bool = True,
        udf_modifying_row_count: bool = True,
        **options: Any,
    ) -> Dataset:
        """Like `map`, but `fn` takes a batch, and returns or yields batches of any format.

        Args:
            batch_size: Rows in a batch; a task's last may have fewer. None is a whole block.
            batch_format: "numpy", which is a dict of arrays, "pandas" or "pyarrow".
            zero_copy_batch: If False, `fn` gets a copy, which it may change.
            udf_modifying_row_count: If False, a later `limit` may be applied before `fn`.
        """
        if batch_size is None and options.get("num_gpus"):
            raise ValueError("With num_gpus, give a batch_size, since a block may not fit a GPU.")
        if batch_size is not None:
            is_chosen = batch_size not in ("auto", "default")
            batch_size = check_count("batch_size", batch_size) if is_chosen else _AUTO_BATCH_ROWS
        more = _tables.checked_format(batch_format), zero_copy_batch, batch_size
        step = partial(_functions.batch_step, keeps_rows=not udf_modifying_row_count)
        return self._calling("MapBatches", fn, options, step, *more)

    def filter(self, fn: Any = None, expr: str | Expr | None = None, **options: Any) -> Dataset:
        """Keep the rows for which a function, or else an expression, is true."""
        if (fn is None) == (expr is None):
            raise ValueError("Give filter either a function or an expr.")
        if isinstance(fn, (Expr, str)):
            fn, expr = None, fn
        if expr is None:
            return self._calling("Filter", fn, options, _functions.filter_step)
        require("expr", expr, (str, Expr), "an expression, or one as a string")
        parsed = expressions._parse(expr) if isinstance(expr, str) else expr
        return self._then(_steps.where(parsed), **options)

    def with_column(self, column_name: str, expr: Expr, **options: Any) -> Dataset:
        return self.with_columns({column_name: expr}, **options)

    def with_columns(self, exprs: Any = None, *more_exprs: Expr, **options: Any) -> Dataset:
        """Add or replace columns: from a dict of expressions, or from those that have an alias."""
        if not isinstance(exprs, dict) or more_exprs:
            listed = [*(exprs if isinstance(exprs, (list, tuple)) else [exprs]), *more_exprs]
            exprs = {getattr(each, "name", None): each for each in listed}
        for name, expr in exprs.items():
            require("A column's value", expr, (Expr,), "an expression, like col('a') or lit(1)")
            nonempty_text(f"The name or alias of {expr}", name)
        return self._then(_steps.with_columns(exprs), **options)

    def add_column(
        self, col: str, fn: Any, *, batch_format: str | None = "pandas", **options: Any
    ) -> Dataset:
        """Add or replace a column with the values that `fn` returns for each batch."""
        nonempty_text("col", col)
        batch_format = _tables.checked_format(batch_format)
        return self._calling("AddColumn", fn, options, _functions.column_step, col, batch_format)

    def select_columns(self, cols: str | list[str], **options: Any) -> Dataset:
        return self._then(_steps.select(column_names("cols", cols)), **options)

    def drop_columns(self, cols: str | list[str], **options: Any) -> Dataset:
        if isinstance(cols, list) and not cols:
            return self._derive(self._node)
        return self._then(_steps.drop(column_names("cols", cols)), **options)

    def rename_columns(self, names: list[str] | dict[str, str], **options: Any) -> Dataset:
        """Rename some columns by a dict from old names to new, or all of them by a list."""
        new = column_names("names", list(names.values()) if isinstance(names, dict) else names)
        return self._then(_steps.rename(dict(names) if isinstance(names, dict) else new), **options)

    def limit(self, limit: int) -> Dataset:
        return self._derive(Limit(self._node, check_count("limit", limit, 0)))

    def union(self, *other: Dataset) -> Dataset:
        # Flat, since a loop may add a thousand datasets one by one.
        inputs = [node.inputs if node.name == "Union" else [node] for node in self._with(other)]
        return self._derive(Combine("Union", tuple(chain.from_iterable(inputs)), _layout.union))

    def zip(self, *other: Dataset) -> Dataset:
        """Put columns side by side. A name that is taken gets `_1`, `_2` and so on."""
        return self._derive(Combine("Zip", self._with(other), _layout.zipped))

    def _with(self, others: Sequence[Dataset]) -> tuple[Node, ...]:
        for other in others:
            require("The other dataset", other, (Dataset,), "a Dataset")
        return (self._node, *(other._node for other in others))

    def _moving(
        self, name: str, plan: Any, keys: Sequence[str] = (), collects: bool = True
    ) -> Dataset:
        return self._derive(Combine(name, (self._node,), plan, _steps.plus(keys), True, collects))

    def repartition(
        self,
        num_blocks: int | None = None,
        target_num_rows_per_block: int | None = None,
        *,
        strict: bool = False,
        shuffle: bool = False,
        keys: list[str] | None = None,
        sort: bool = False,
    ) -> Dataset:
        """Make this many blocks, or blocks of exactly this many rows but for the last.

        With `keys`, rows that share them share a block, and the blocks are sorted by them.
        """
        if (num_blocks is None) == (target_num_rows_per_block is None):
            raise ValueError("Give repartition either num_blocks or target_num_rows_per_block.")
        if num_blocks is None:
            if shuffle or keys:
                raise ValueError("shuffle and keys need num_blocks, not target_num_rows_per_block.")
            rows = check_count("target_num_rows_per_block", target_num_rows_per_block)
            return self._moving(
                f"Repartition({rows} rows)", partial(_layout.into_rows, rows), collects=False
            )
        count = check_count("num_blocks", num_blocks)
        name = f"Repartition({count})"
        if keys:
            keys = column_names("keys", keys)
            return self._moving(name, partial(_layout.by_keys, keys, count), keys)
        source = self.random_shuffle() if shuffle else self
        return source._moving(name, partial(_layout.into_count, count))

    def sort(
        self, key: str | list[str], descending: bool | list[bool] = False, boundaries: Any = None
    ) -> Dataset:
        """Sort stably. NaNs and then nulls come last, in either direction."""
        ignored("it picks them from a sample. The order of rows is the same")(
            "boundaries", boundaries
        )
        keys = column_names("key", key)
        ways = (
            list(descending) if isinstance(descending, (list, tuple)) else [descending] * len(keys)
        )
        if len(ways) != len(keys):
            raise ValueError(
                f"descending has {len(ways)} flags for the keys {keys}. Give one each."
            )
        for way in ways:
            flag("descending", way)
        return self._moving(f"Sort({keys})", partial(_exchange.sort, "Sort", keys, ways), keys)

    def random_shuffle(
        self, *, seed: int | None = None, num_blocks: int | None = None, **ray_remote_args: Any
    ) -> Dataset:
        """Shuffle all rows. A seed gives one order, whatever the blocks and the cluster are."""
        refused("Call repartition afterwards.")("num_blocks", num_blocks)
        keys = [_steps.SHUFFLE_KEY]
        keyed = self._then(_steps.shuffle_key(_seed(seed)), **ray_remote_args)
        shuffle = partial(_exchange.sort, "Shuffle", keys, [False])
        return keyed._moving("RandomShuffle", shuffle, keys)._then(_steps.drop(keys, "DropKey"))

    def randomize_block_order(self, *, seed: int | None = None) -> Dataset:
        return self._moving("RandomizeBlockOrder", partial(_layout.shuffled_blocks, _seed(seed)))

    def random_sample(self, fraction: float, *, seed: int | None = None) -> Dataset:
        """Keep each row with this probability."""
        require("fraction", fraction, (int, float), "a number")
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, not {fraction}.")
        return self._then(_steps.sample(fraction, _seed(seed)))

    def groupby(
        self, key: str | list[str] | None, num_partitions: int | None = None
    ) -> GroupedData[Dataset]:
        """Group by these columns, or put all rows in one group."""
        keys = [] if key in (None, []) else column_names("key", key)
        return GroupedData(self, keys, _partition_count(num_partitions), self._derive)

    def join(
        self,
        ds: Dataset,
        join_type: str = "inner",
        num_partitions: int | None = None,
        on: Sequence[str] = ("id",),
        right_on: Sequence[str] | None = None,
        left_suffix: str | None = None,
        right_suffix: str | None = None,
        *,
        condition: Any = None,
        partition_size_hint: int | None = None,
        aggregator_ray_remote_args: dict[str, Any] | None = None,
        validate_schemas: bool = False,
    ) -> Dataset:
        """Join on equal keys. The keys' types are always checked."""
        if join_type not in _join.KINDS:
            raise ValueError(f"join_type must be one of {_join.KINDS}, not {show(join_type)}.")
        refused("Filter the result of the join.")("condition", condition)
        ignored("it measures the partitions")("partition_size_hint", partition_size_hint)
        ignored("a join has no actors")("aggregator_ray_remote_args", aggregator_ray_remote_args)
        keys, right_keys = column_names("on", on), column_names("right_on", right_on or on)
        if len(keys) != len(right_keys):
            raise ValueError(f"on and right_on must be as long, not {keys} and {right_keys}.")
        suffixes, count = (left_suffix or "", right_suffix or ""), _partition_count(num_partitions)
        join = _join.Join(join_type, keys, right_keys, *suffixes, count)
        return self._derive(
            Combine(f"Join({join_type}, {keys})", self._with([ds]), join.plan, collects=True)
        )

    def materialize(self) -> MaterializedDataset:
        """Run the plan, and return a dataset that holds the result in the object store."""
        return self._holding(list(self._pieces(collects=True)))

    def num_blocks(self) -> int:
        raise NotImplementedError("Blocks are made as a dataset runs. Call materialize() first.")

    def iterator(self) -> DataIterator:
        return DataIterator(self, self._pieces, self.stats)

    def streaming_split(
        self,
        n: int,
        *,
        equal: bool = False,
        locality_hints: list[str] | None = None,
        equal_batches: bool = False,
    ) -> list[DataIterator]:
        """Return iterators that share one run in each epoch, and each row goes to one of them.

        Their counts of rows differ by at most one. With `equal`, such last rows are dropped. With
        `equal_batches`, such a row joins its part's last batch, so all have as many batches.
        """
        _no_locality("locality_hints", locality_hints)
        return split(self, check_count("n", n), equal, equal_batches)

    def _split(self, counts: Callable[[int], Sequence[int]]) -> list[MaterializedDataset]:
        pieces = list(self._pieces(collects=True))
        return [self._holding(run) for run in divided(pieces, counts(rows_of(pieces)))]

    def split(
        self, n: int, *, equal: bool = False, locality_hints: list[Any] | None = None
    ) -> list[MaterializedDataset]:
        """Run the plan, and cut the rows into n runs. With `equal`, up to n - 1 are dropped."""
        _no_locality("locality_hints", locality_hints)
        n = check_count("n", n)
        return self._split(lambda rows: even_counts(rows - rows % n * equal, n))

    def split_at_indices(self, indices: list[int]) -> list[MaterializedDataset]:
        ends = [check_count("Each index", index, 0) for index in indices]
        if not ends or ends != sorted(ends):
            raise ValueError(f"indices must be one or more numbers in rising order, not {ends}.")
        return self._split(lambda rows: [*(b - a for a, b in pairwise([0, *ends])), rows])

    def split_proportionately(self, proportions: list[float]) -> list[MaterializedDataset]:
        """Return a part for each proportion and one for the rest, each with at least one row."""
        if not proportions or min(proportions) <= 0 or sum(proportions) >= 1:
            raise ValueError(f"proportions must be above 0 and sum to under 1, not {proportions}.")

        def counts(rows: int) -> list[int]:
            ends = [0, *(int(rows * share) for share in accumulate(proportions)), rows]
            for at in range(len(proportions), 0, -1):
                ends[at] = min(max(ends[at], at), ends[at + 1] - 1)
            if ends[1] < 1:
                raise ValueError(f"{rows} rows are too few for {len(ends) - 1} parts.")
            return [end - start for start, end in pairwise(ends)]

        return self._split(counts)

    def train_test_split(
        self,
        test_size: float,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        stratify: str | None = None,
    ) -> tuple[MaterializedDataset, MaterializedDataset]:
        """Return the first rows and the last: a share of them, or a number if it is an integer.

        With `stratify`, that share is taken of each value of this column.
        """
        require("test_size", test_size, (int, float), "a share or a number of rows")
        source = (self.random_shuffle(seed=seed) if shuffle else self).materialize()
        rows, is_count = source.count(), isinstance(test_size, int)
        if not 0 < test_size < (rows if is_count else 1):
            raise ValueError(
                f"test_size must be between 0 and 1, or an integer between 0 and {rows}, the count "
                f"of rows, not {test_size}."
            )
        if stratify is not None:
            groups = source.groupby(stratify)
            counts = {repr(row[stratify]): row["count()"] for row in groups.count().take_all()}
            quotas = _quotas(
                counts, int(test_size) if is_count else rows - int(rows * (1 - test_size))
            )
            train, test = (
                groups.map_groups(
                    _stratum, batch_format="pyarrow", fn_args=(stratify, quotas, is_test)
                )
                for is_test in (False, True)
            )
            if shuffle:
                train, test = (part.random_shuffle(seed=seed) for part in (train, test))
            return train.materialize(), test.materialize()
        if is_count:
            first, last = source.split_at_indices([rows - int(test_size)])
        else:
            first, last = source.split_proportionately([1 - test_size])
        return first, last


def _quotas(counts: dict[str, int], wanted: int) -> dict[str, int]:
    """Share rows out among groups, in proportion, by the largest remainders."""
    total = sum(counts.values())
    shares = {key: divmod(count * wanted, total) for key, count in counts.items()}
    spare = wanted - sum(whole for whole, _ in shares.values())
    ranked = sorted(shares, key=lambda key: -shares[key][1])
    return {key: shares[key][0] + (rank < spare) for rank, key in enumerate(ranked)}


def _stratum(group: Any, column: str, quotas: dict[str, int], is_test: bool) -> Any:
    boundary = len(group) - quotas[repr(_keys.comparable(group[column][:1])[0].as_py())]
    return group[boundary:] if is_test else group[:boundary]


class MaterializedDataset(Dataset):
    """A dataset whose blocks are in the object store, so that consuming it runs nothing again."""

    _node: Blocks

    def num_blocks(self) -> int:
        return len(self._node.pieces)

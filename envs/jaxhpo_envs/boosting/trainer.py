"""Fits that advance together, by a chunk of rounds."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xgboost

from jaxhpo_envs.boosting.export import build_booster
from jaxhpo_envs.boosting.growth import choose_block_size
from jaxhpo_envs.boosting.params import (
    MAX_DEPTH,
    compute_depth_limit,
    convert_params,
    find_unsupported_reason,
)
from jaxhpo_envs.boosting.rounds import Chunk, FitSettings, Trees, run_rounds
from jaxhpo_envs.boosting.table import Table
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.pools.batching import Batcher


@dataclass(eq=False)
class FitState:
    """One fit between two chunks. `margins` is [K, N] on the device, for K outputs."""

    settings: FitSettings
    margins: jax.Array

    def copy_trees(self, chunk: Chunk) -> Trees:
        """Returns a host copy of the trees in this fit's `chunk`, without levels that it lacks."""
        node_count = 2 << self.settings.params.max_depth
        return Trees(*(np.array(part)[..., :node_count].copy() for part in chunk.trees))


class BatchedTrainer:
    """Boosts any number of fits on `table` with a single compiled program.

    A fit's result depends on its hyperparameters and seed, and not on the other fits.

    Args:
        max_block_size: The fits in one call of the program. It has fewer on a large table.
        chunk_rounds: The rounds that one call of `advance_fits` adds to every fit.
        max_depth: A limit for all fits. A lower one compiles faster.

    Attributes:
        batcher: Calls `advance_fits` for fits that run in different threads.
    """

    def __init__(
        self,
        table: Table,
        max_block_size: int = 16,
        chunk_rounds: int = 8,
        max_depth: int = MAX_DEPTH,
    ) -> None:
        if min(max_block_size, chunk_rounds, max_depth) < 1:
            raise JaxhpoError(
                f"{max_block_size=}, {chunk_rounds=} and {max_depth=} must be positive."
            )
        self._table, self.chunk_rounds = table, chunk_rounds
        self._max_depth = min(max_depth, compute_depth_limit(table))
        entry_count = len(table.device.entry_rows) * len(table.initial_margins)
        self._block_size = choose_block_size(max_block_size, entry_count)
        self.batcher = Batcher(self.advance_fits)

    def start_fit(self, params: Mapping[str, Any], seed: int) -> FitState:
        """Returns a fit of `params`, which have XGBoost's names, before its first round."""
        if reason := find_unsupported_reason(self._table, params, self._max_depth):
            raise JaxhpoError(f"The batched trainer does not support this fit: {reason}.")
        tree_params = convert_params(self._table, params)
        settings = FitSettings(tree_params, np.uint32(seed % 2**32), np.int32(0))
        return FitState(settings, self._table.initial_margins)

    def advance_fits(self, fits: Sequence[FitState]) -> list[Chunk]:
        """Adds `chunk_rounds` rounds to all `fits`, in place, and returns their chunks."""
        chunks = {}
        by_depth = sorted(fits, key=lambda fit: -fit.settings.params.max_depth)
        for block in itertools.batched(by_depth, self._block_size, strict=False):
            for fit, (margins, chunk) in zip(block, self._run_block(block), strict=True):
                completed_rounds = fit.settings.completed_rounds + self.chunk_rounds
                fit.settings = fit.settings._replace(completed_rounds=completed_rounds)
                fit.margins, chunks[fit] = margins, chunk
        # Fits that start in the meantime then join the next batch, instead of forming their own.
        jax.block_until_ready([fit.margins for fit in fits])
        return [chunks[fit] for fit in fits]

    def export_model(self, fit: FitState, trees: Sequence[Trees]) -> xgboost.Booster:
        """Returns XGBoost's model of `trees`: `fit.copy_trees` of its chunks, from the first."""
        joined = Trees(*map(np.concatenate, zip(*trees, strict=True)))
        return build_booster(self._table, fit.settings.params, joined)

    def _run_block(self, fits: Sequence[FitState]) -> list[tuple[jax.Array, Chunk]]:
        """Pads `fits` to the block size with fits of depth 0, which grow nothing."""
        padding_count, first = self._block_size - len(fits), fits[0]
        idle = first.settings._replace(params=first.settings.params._replace(max_depth=np.int32(0)))
        margins = [fit.margins for fit in fits] + [first.margins] * padding_count
        settings = [fit.settings for fit in fits] + [idle] * padding_count
        stacked = jax.tree.map(lambda *scalars: np.array(scalars), *settings)
        with _override_jax_config():
            results = run_rounds(
                self._table.device, margins, stacked, self.chunk_rounds, self._max_depth
            )
        return results[: len(fits)]


@contextlib.contextmanager
def _override_jax_config() -> Iterator[None]:
    """Enables int64, and undoes settings that would break or change a fit, for this thread."""
    with (
        jax.enable_x64(True),
        jax.threefry_partitionable(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
    ):
        yield

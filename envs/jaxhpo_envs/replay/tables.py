"""Recordings as arrays of one shape, with one number for each row of each trial."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxhpo_envs.families import get_family
from jaxhpo_envs.replay.recordings import Recording, Recordings
from jaxhpo_envs.replay.status import Choice

N_ROWS, N_FOLDS = 2048, 5


class Rows(NamedTuple):
    """The validation or test rows of `T` tables, for `C` choices.

    Attributes:
        values: `[T, C, R]`, the true class's probability, or the error in standard deviations.
        row_weights: `[T, R]`, each row's weight in a mean; 0 where a table has fewer rows.
    """

    values: Any
    row_weights: Any


class ReplayTables(NamedTuple):
    """`T` tables and `C` choices.

    Attributes:
        seconds: `[T, C, folds]`.
        expected_seconds: `[T, C]`, for all folds; infinite for a choice that was not recorded.
        base_loss: `[T]`, the loss of a constant prediction.
        shape: `[T, 3]`, the numbers of training rows, features and classes.
        family, rank, effort, startup_seconds: `[C]`. `family` is an alphabetical index.
    """

    valid: Rows
    test: Rows
    seconds: Any
    expected_seconds: Any
    base_loss: Any
    shape: Any
    family: Any
    rank: Any
    effort: Any
    startup_seconds: Any


def list_choices(recordings: Recordings) -> list[Choice]:
    """Return the sorted choices that occur in any of `recordings`."""
    pairs = (pair for table in recordings.values() for pair in table.items())
    return sorted({choice for pair in pairs for choice in _get_choices(*pair)})


def stack_recordings(recordings: Recordings, choices: Sequence[Choice]) -> ReplayTables:
    """Return the trials of `choices` in `recordings` as padded NumPy arrays."""
    shape = len(recordings), len(choices)
    valid, test = (
        Rows(np.ones((*shape, N_ROWS), np.float32), np.zeros((shape[0], N_ROWS), np.float32))
        for _ in range(2)
    )
    seconds = np.zeros((*shape, N_FOLDS), np.float32)
    expected_seconds = np.full(shape, np.inf, np.float32)
    base_losses, shapes = [], []
    for table_index, table in enumerate(recordings.values()):
        for family, recording in table.items():
            n_folds = recording.seconds.shape[1]
            for trial, choice in enumerate(_get_choices(family, recording)):
                if choice not in choices:
                    continue
                index = table_index, choices.index(choice)
                seconds[index][:n_folds] = _remove_startup_time(family, recording.seconds[trial])
                expected_seconds[index] = n_folds * recording.expected_seconds[trial]
                _set_row_values(valid, index, recording, recording.valid[trial], recording.valid_y)
                _set_row_values(test, index, recording, recording.test[trial], recording.test_y)
        class_priors = np.unique(recording.valid_y, return_counts=True)[1] / len(recording.valid_y)
        base_losses.append(-class_priors @ np.log(class_priors) if recording.shape[2] else 1.0)
        shapes.append(recording.shape)
    family_names, ranks, efforts = zip(*choices, strict=True)
    startup_seconds = [get_family(family).startup_seconds for family in family_names]
    by_table = (np.array(values, np.float32) for values in (base_losses, shapes))
    by_choice = (np.array(values, np.float32) for values in (ranks, efforts, startup_seconds))
    families = np.unique(family_names, return_inverse=True)[1].astype(np.int32)
    return ReplayTables._make(
        [valid, test, seconds, expected_seconds, *by_table, families, *by_choice]
    )


def _get_choices(family: str, recording: Recording) -> list[Choice]:
    pairs = zip(recording.ranks.tolist(), recording.efforts.tolist(), strict=True)
    return [Choice(family, rank, effort) for rank, effort in pairs]


def _remove_startup_time(family: str, seconds: np.ndarray) -> np.ndarray:
    """Remove the start-up time from `seconds`: a replay charges it to its own first trial."""
    return np.median(seconds) if get_family(family).startup_seconds else seconds


def _set_row_values(
    rows: Rows, index: tuple[int, int], recording: Recording, outputs: np.ndarray, y: np.ndarray
) -> None:
    """Set `rows` at the table and choice `index` from a fixed sample of `outputs` and `y`."""
    if recording.shape[2]:
        values = np.exp(outputs[np.arange(len(y)), y].astype(np.float32))
    else:
        values = (outputs[:, 0] - y) / recording.valid_y.std()
    values = np.random.default_rng(0).permutation(values)[:N_ROWS]
    rows.values[index][: len(values)] = values
    rows.row_weights[index[0], : len(values)] = 1 / len(values)

"""The interface to one type of model. The defaults are valid for any estimator."""

import functools
import importlib
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families import FAMILY_DIRECTORY
from jaxhpo_envs.spaces import Params
from jaxhpo_envs.spaces.dimensions import get_value_key

if TYPE_CHECKING:
    from jaxhpo_envs.families.stages import Request, Stage
    from jaxhpo_envs.preprocessing.encoding import Encoding

# The value of `size_param` that `work` gets if each fit chooses its iteration count.
AUTO_SIZE = "auto_size"
MIN_WIDE_FEATURES = 150


class Family:
    """A model family. Its methods get `params` with defaults, and without a pipeline prefix."""

    name = ""
    library = ""
    # The classifier and the regressor, as `library` exports them.
    classes: tuple[str, str] = ("", "")
    # The optional dependency group that installs `library`.
    extra = ""
    encoding: Encoding = "codes"
    # If not None, text columns become sparse n-grams, and the estimator gets these arguments.
    ngram_settings: ClassVar[Params | None] = None
    # Constructor arguments that the command line always passes.
    settings: ClassVar[Params] = {}
    # Changes to the start values for the trials after the first, where no prior chooses them.
    additional_start_params: ClassVar[tuple[Params, ...]] = ()
    # The initial design takes each cycle's changes in turn, where the space has all their names.
    variant_cycles: ClassVar[tuple[tuple[Params, ...], ...]] = ()
    # The iteration count: the hyperparameter whose smaller values are checkpoints of one fit.
    size_param: str | None = None
    # The value of `size_param` that the library uses for None.
    default_size: int | None = None
    # The hyperparameter whose values all use the same cached intermediate result.
    reuse_param: str | None = None
    threads_param: str | None = None
    # Whether `stages` follows `Control.threads` while it runs.
    supports_thread_changes = False
    # Whether `stages` follows `Request.is_batched`.
    supports_batching = False
    # The values, besides one iteration, with which a fit does little more than compile.
    warm_up_params: ClassVar[Params] = {}
    # A fit can use one thread for about this many cells of the table.
    cells_per_thread = math.inf
    # Fit time grows as the number of rows to this power.
    time_exponent = 1.2
    # The early-stopped iteration count grows as the number of rows to this power.
    rounds_exponent = 0.0
    # Whether more iterations can overfit, so that a fit should monitor its validation loss.
    supports_early_stopping = False
    # The throughput of transferring a model from its worker and saving it.
    bytes_per_second = 100e6
    needs_scaled_target = False
    # The minimum and maximum scale of a regression target that the built-in spaces suit.
    target_scales = 1e-3, 1e10
    # Hyperparameters whose meaning depends on the unit of a regression target.
    unit_params: frozenset[str] = frozenset()
    needs_label_codes = False
    # Whether `compute_output` takes an array of codes in place of a DataFrame with categoricals.
    predicts_from_codes = False
    predicts_with_openmp = False
    # Hyperparameters that the estimator takes as extra keywords, and `get_params` does not list.
    keyword_params: frozenset[str] = frozenset()
    # The hyperparameters that `canonical` and `stages` support. They are used only while all
    # others have their defaults, so an option that the library adds later gets a plain fit.
    safe_params: frozenset[str] = frozenset()

    # For blends: the prior mean score, in standard deviations of all families' scores.
    prior_mean_score = 0.0
    # The additional time of the first fit in a process.
    startup_seconds = 0.0
    # The time for one cell of the table and one unit of `work`.
    cell_seconds = 1e-6

    def create_estimator(self, task: str, seed: int) -> Any:
        """Return the library's default estimator for `task`, with `random_state=seed`."""
        name = self.classes[task == "regression"]
        if not name:
            raise JaxhpoError(f"{self.name} cannot do {task}.")
        try:
            library = importlib.import_module(self.library)
        except ModuleNotFoundError as error:
            raise JaxhpoError(
                f"{self.name} needs {error.name}: install jaxhpo with its [{self.extra}] extra."
            ) from None
        estimator = getattr(library, name)(**self.settings)
        has_seed = "random_state" in estimator.get_params()
        return estimator.set_params(random_state=seed) if has_seed else estimator

    def has_class(self, module: str, name: str) -> bool:
        """Return whether the class `name` of `module` is one of this family's estimators."""
        return name in self.classes and f"{module}.".startswith(f"{self.library}.")

    def accepts_frame(self, model: Any, X: Any, names: Collection[str]) -> bool | None:
        """Return whether `model` takes the frame `X` as it is, or None to find out by a small fit.

        `names` are the searched hyperparameters and the keywords of `fit`.
        """
        return None

    def enable_categories(self, model: Any) -> Any:
        """Return a form of `model` that takes categorical columns, or None if it has no other."""
        return None

    def set_fit_params(self, model: Any, thread_count: int) -> Params:
        """Configure `model` for a fit on `thread_count` threads, and return the replaced values."""
        if not self.threads_param:
            return {}
        original = {self.threads_param: getattr(model, self.threads_param)}
        model.set_params(**{self.threads_param: thread_count})
        return original

    def restore_params(self, model: Any, params: Params) -> None:
        """Set `params`, the result of `set_fit_params`, on `model`, which may be fitted."""
        model.set_params(**params)

    def get_space_file(self, space: str = "wide") -> Path:
        """Return the file of the built-in `space`, "wide" or "paper"; any other value is a path."""
        if space not in ("wide", "paper"):
            return Path(space)
        path = FAMILY_DIRECTORY / (
            f"{self.name}.toml" if space == "wide" else f"{self.name}.paper.toml"
        )
        if not path.exists():
            raise JaxhpoError(f"The paper has no space for {self.name}: use the wide one.")
        return path

    def get_blend_space_file(self) -> Path:
        """Return the space file for a blend, which has no refinement; by default the wide one."""
        path = FAMILY_DIRECTORY / f"{self.name}.blend.toml"
        return path if path.exists() else self.get_space_file()

    def get_pinned_params(self, user_params: Params) -> Params:
        """Return the hyperparameters that a built-in space must not search, given `user_params`."""
        return user_params

    def migrate_params(self, params: Params, is_classifier: bool) -> Params:
        """Return the searched `params`, with values replaced that the library no longer accepts."""
        return params

    def resolve_renamed_param(self, model: Any, name: str, value: Any) -> tuple[str, Any]:
        """Return the `(name, value)` to set on `model`, converted if the library removed `name`."""
        return name, value

    def supports_params(self, model: Any, params: Params) -> bool:
        """Return whether `canonical` and `stages` are valid for `model`'s class with `params`."""
        return (
            bool(self.safe_params)
            and get_non_default_params(model, params).keys() <= self.safe_params
        )

    def canonical(self, params: Params) -> Params:
        """Return a form of `params` that is equal for all that give the same model."""
        return params

    def work(self, params: Params) -> float:
        """Return the expected cost of a fit with `params`, relative to others on the same rows."""
        return 1.0

    def estimate_fit_seconds(
        self, work: float, n_rows: int, n_columns: int, n_classes: int
    ) -> float:
        """Estimate the single-core time of a fit of `work` on a table of this shape."""
        return 0.005 + self.cell_seconds * work * n_rows * n_columns * max(n_classes / 2, 1)

    def get_metric_params(self, metric: str) -> Params:
        """Return the hyperparameters that train for the loss of the scorer `metric`, if any."""
        return {}

    def get_max_pretraining_rows(self, n_classes: int) -> int:
        """Return the maximum row count of a pretraining table with `n_classes`."""
        return 60_000 // max(n_classes, 1)

    def get_max_iterations(self, params: Params) -> float:
        """Return the maximum iteration count of an early-stopped fit with `params`."""
        return math.inf

    def get_low_cost_start(self, n_features: int) -> Params:
        """Return overrides of the start values for a small budget and `n_features` columns."""
        return {}

    def get_max_refinement_factor(self, params: Params) -> float:
        """Return the maximum useful `factor` of `refined` for `params`."""
        return 1.0

    def refine_params(self, params: Params, factor: float) -> Params:
        """Return overrides of `params` that give a better model for `factor` times the work."""
        return {}

    def get_training_progress(self, params: Params) -> float:
        """Return the amount of training with `params`, in a unit that `refined` never lowers."""
        return get_positive_float(params.get(str(self.size_param)), 1.0)

    def get_gpu_params(self) -> Params:
        """Return the constructor arguments that move fits to the first GPU."""
        raise JaxhpoError(f"{self.name} cannot fit on a GPU; only xgboost and mlp can.")

    def get_gpu_index(self, model: Any) -> int | None:
        """Return the index of the GPU that `model` is set to fit on, or None."""
        return None

    def compute_output(self, model: Any, method: str, X: Any) -> Any:
        """Return `getattr(model, method)(X)`, by a faster implementation if the family has one.

        That need not validate `X`, which has the columns of `fit`, in this family's `encoding`.
        """
        return getattr(model, method)(X)

    def detach(self, model: Any) -> tuple[Any, bytes]:
        """Split the fitted `model` into a copy for skops, and bytes in a family-specific format."""
        return model, b""

    def attach(self, model: Any, saved: bytes) -> None:
        """Restore into `model` the bytes `saved` that `detach` returned."""

    def truncate(self, model: Any, size: int) -> None:
        """Reduce `model`, built by a `Stage`, to its first `size` iterations, in place."""
        raise NotImplementedError

    def stages(self, model: Any, request: Request) -> Iterator[Stage] | None:
        """Return an iterator that fits `model` and yields a `Stage` for each checkpoint.

        Returns None where the result could differ from that of `model.fit` on `request.fold`.
        """
        return None


def get_non_default_params(model: Any, params: Params) -> Params:
    """Return the entries of `params` that differ from the defaults of `model`'s class."""
    defaults = _get_default_params(model.__class__)
    return {
        name: value
        for name, value in params.items()
        if name not in defaults or get_value_key(value) != get_value_key(defaults[name])
    }


@functools.cache
def _get_default_params(estimator_class: type) -> Params:
    return estimator_class().get_params(deep=False)


def count_boosting_cells(n_rows: int, n_columns: int, n_classes: int) -> int:
    """Return the table cells that one round of leaf-wise boosting costs, with fixed costs as cells.

    Scanning a column's histogram costs about 4,000 rows, and partitioning the rows about 5 columns.
    """
    return (n_rows + 4000) * (n_columns + 5) * (n_classes if n_classes > 2 else 1)


def get_positive_float(value: Any, default: float) -> float:
    """Return `value` if it is a positive number, or else `default`, as for None or "sqrt"."""
    try:
        return float(value) if 0 < value < 1e12 else default
    except TypeError, ValueError:
        return default

"""The options, output and error handling that the commands share."""

import _thread
import contextlib
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families import AUTO, FAMILY_NAMES
from jaxhpo_envs.files import explain_full_disk
from jaxhpo_envs.imports import preload

INTERRUPTED_EXIT_CODE = 130
SECONDS = click.FloatRange(0, min_open=True)
COUNT = click.IntRange(1)
PATH = click.Path(path_type=Path)
# scikit-learn has adapter packages that import these, and no saved model uses them.
_OPTIONAL_ARRAY_LIBRARIES = "cupy", "dask", "torch"

_logger = logging.getLogger(__name__)


class _Fraction(click.FloatRange):
    """A number between 0 and 1. Unlike `click.FloatRange`, it rejects NaN."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if not 0 < (fraction := super().convert(value, param, ctx)) < 1:
            self.fail(f"{value} is not between 0 and 1.", param, ctx)
        return fraction


FRACTION = _Fraction(0, 1, min_open=True, max_open=True)

Decorator = Callable[[Any], Any]


def combine_options(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


model_option = click.option("--model", type=click.Choice(FAMILY_NAMES), default="xgboost")
models_option = click.option(
    "--model",
    type=click.Choice([AUTO, *FAMILY_NAMES]),
    default=["xgboost"],
    multiple=True,
    help="Repeat it, or give auto, to blend several.",
)
workers_option = click.option(
    "--workers", type=COUNT, help="Processes that fit.  [default: all cores]"
)
seed_option = click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0)
device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"]),
    default="auto",
    help="Where the agent runs.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
reading_options = combine_options(
    click.option("--encoding", metavar="NAME", help="Of a text file that is not Unicode."),
    click.option("--separator", metavar="CHAR", help="Between the fields of a text file."),
    click.option("--header-row", type=click.IntRange(0), help="Its number, or 0 for none."),
    click.option("--sheet", metavar="NAME", help="Of a workbook."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="Of 01/02/2024."),
    click.option("--missing", metavar="TEXT", multiple=True, help="Another word for missing."),
)


class _StandardErrorHandler(logging.Handler):
    """Writes each message to standard error, escaped. A broken pipe is ignored."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(BrokenPipeError):
            click.echo(escape_control_characters(record.getMessage()), err=True)


@contextlib.contextmanager
def _log_to_standard_error() -> Iterator[None]:
    """Send the package's log records of level INFO and above to standard error only."""
    logger, handler = logging.getLogger("jaxhpo"), _StandardErrorHandler()
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def escape_control_characters(text: str) -> str:
    """Return `text` with its control characters, except newlines, escaped."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


@contextlib.contextmanager
def command_context() -> Iterator[None]:
    """Print log records, warnings and errors as single messages, and stop the workers on exit."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handler = (
        signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main_thread else None
    )
    previous_hook = sys.unraisablehook

    def reraise_interrupt(unraisable: Any) -> None:
        """Raise again an interrupt that JAX's garbage collector callback would discard."""
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main, [signal.SIGTERM]).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = reraise_interrupt
    with _log_to_standard_error():
        try:
            # Every other write names its file.
            destination = "standard output or the temporary directory (TMPDIR)"
            with warnings.catch_warnings(), explain_full_disk(destination):
                warnings.showwarning = lambda message, *_, **__: _logger.warning(
                    "Warning: %s", message
                )
                yield
        except BrokenPipeError:
            # The reader closed the pipe, as `head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(0)
        except (JaxhpoError, OSError) as error:
            raise click.ClickException(escape_control_characters(str(error))) from None
        except MemoryError:
            raise click.ClickException("There is not enough memory for this table.") from None
        except KeyboardInterrupt:
            _logger.info("Interrupted before there was a result.")
            sys.exit(INTERRUPTED_EXIT_CODE)
        finally:
            sys.unraisablehook = previous_hook
            if previous_handler is not None:
                signal.signal(signal.SIGTERM, previous_handler)
            if pools := sys.modules.get("jaxhpo_envs.pools"):
                pools.stop_workers()


def preload_with_skops(module: str) -> None:
    """Import `module` and `skops.io`, whose import scans all of scikit-learn and SciPy's ufuncs.

    This must not run in a thread: SciPy fails if it finds a half-imported module in `sys.modules`.
    """
    # skops looks for each ufunc in `sys.modules` in order, so their module is imported first.
    preload(["scipy.special", module])
    # The scan skips a package whose import fails, and None in `sys.modules` makes it fail.
    blocked = [name for name in _OPTIONAL_ARRAY_LIBRARIES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked))  # type: ignore[arg-type]
    try:
        preload(["skops.io"])
    finally:
        for name in blocked:
            del sys.modules[name]

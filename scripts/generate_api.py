"""Write docs/api.md from the docstrings of the public names."""

import annotationlib
import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

API_PAGE = Path(__file__).parent.parent / "docs" / "api.md"

_HEADER = """# API reference

Generated from the docstrings by `scripts/generate_api.py`. Methods that a class inherits
from scikit-learn, Optuna or gymnax are as those libraries document them."""
# Classes that the public functions return, and that a user does not import.
_RESULT_CLASSES = (
    "jaxhpo.storage.table_model.TableModel",
    "jaxhpo.search.tuner_trial.Trial",
    "jaxhpo.minimizer.MinimizeResult",
    "jaxhpo.training_minimizer.TrainingResult",
    "jaxhpo.policies.policy.Policy",
)
# Methods of public classes that only jaxhpo or Optuna calls.
_INTERNAL_METHODS = {
    *("apply_decision", "estimate_text_width", "evaluate", "fill_defaults", "from_fitted", "read"),
    *("infer_relative_search_space", "invert_outputs", "pad_probabilities", "predict_outputs"),
    *("encode_table", "predict_unchecked", "require_residuals"),
}
_SECTIONS = "Args|Parameters|Attributes|Returns|Yields|Raises"
_SECTION_HEADING = re.compile(rf"^({_SECTIONS})(:|\n-+)$", re.MULTILINE)
_MAX_LINE_LENGTH = 100


def render_page() -> str:
    """Return the Markdown of the whole reference."""
    groups = {}
    for package in map(importlib.import_module, ("jaxhpo", "jaxhpo_envs")):
        groups[package.__name__] = [getattr(package, name) for name in package.__all__]
    paths = (path.rpartition(".") for path in _RESULT_CLASSES)
    groups["Results"] = [getattr(importlib.import_module(path[0]), path[2]) for path in paths]
    blocks = [_HEADER]
    for title, objects in groups.items():
        links = (f"[`{item.__name__}`](#{item.__name__.lower()})" for item in objects)
        blocks += [f"## {title}", ", ".join(links)]
        for item in objects:
            blocks += _render_object(item, shows_constructor=title != "Results")
    return "\n\n".join(blocks) + "\n"


def render_docstring(docstring: str) -> Iterator[str]:
    """Yield the Markdown blocks of a `docstring` in Google's or NumPy's style."""
    text, *sections = _SECTION_HEADING.split(inspect.cleandoc(docstring))
    yield text.strip()
    for title, marker, body in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        yield f"**{'Parameters' if title == 'Args' else title}**"
        body = textwrap.dedent(body).strip()
        if marker == ":" and title in ("Returns", "Yields"):
            yield " ".join(body.split())
            continue
        entries = re.split(r"\n(?=\S)", body)
        yield "\n".join(_render_entry(entry, is_numpy=marker != ":") for entry in entries)


def _render_entry(entry: str, is_numpy: bool) -> str:
    head, _, description = entry.partition("\n" if is_numpy else ": ")
    names, _, type_name = head.partition(" : ")
    line = "- " + ", ".join(f"`{name.strip()}`" for name in names.split(","))
    line += f" ({type_name})" if type_name else ""
    return f"{line}: {' '.join(description.split())}" if description.strip() else line


def _render_object(item: Any, shows_constructor: bool) -> Iterator[str]:
    yield f"### `{item.__name__}`"
    is_class = inspect.isclass(item)
    if not is_class or (shows_constructor and not issubclass(item, Exception | enum.Enum)):
        yield _render_signature(item.__name__, item)
    yield from render_docstring(item.__doc__)
    if is_class and issubclass(item, enum.Enum):
        yield "Members: " + ", ".join(f"`{member.name}`" for member in item) + "."
    for name, member in _list_members(item) if is_class else ():
        yield f"#### `{item.__name__}.{name}`"
        if callable(function := getattr(item, name)):
            yield _render_signature(name, function)
        yield from render_docstring(member.__doc__)


def _list_members(cls: type) -> list[tuple[str, Any]]:
    """Return the methods and properties that jaxhpo defines and documents for users of `cls`."""
    # The methods of a range are the interface between a space and the search.
    if cls.__module__ == "jaxhpo_envs.spaces.dimensions":
        return []
    members: dict[str, Any] = {}
    for base in (base for base in cls.__mro__ if base.__module__.startswith("jaxhpo")):
        for name, value in vars(base).items():
            member = value.fget if isinstance(value, property) else getattr(base, name, None)
            is_own = str(getattr(member, "__module__", "")).startswith("jaxhpo")
            is_internal = name.startswith("_") or name in _INTERNAL_METHODS
            documented = value if isinstance(value, property) else member
            if is_own and inspect.isroutine(member) and documented.__doc__ and not is_internal:
                members.setdefault(name, documented)
    return list(members.items())


def _render_signature(name: str, function: Any) -> str:
    """Return a code block of the call, with defaults but without annotations."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    # A factory, a sentinel and an enum member have no `repr` that is valid Python.
    call = re.sub("<factory>|Ellipsis", "...", f"{name}{inspect.Signature(parameters)}")
    call = re.sub(r"<([\w.]+): \d+>", r"\1", call)
    lines = textwrap.fill(call, _MAX_LINE_LENGTH, subsequent_indent="    ", break_on_hyphens=False)
    return f"```py\n{lines}\n```"


if __name__ == "__main__":
    API_PAGE.write_text(render_page(), encoding="utf-8")

"""In-memory migration of models saved in an older format or by an older scikit-learn."""

import io
import re
from typing import Any

import numpy as np

from jaxhpo.ensemble.averaging import Averaged


def migrate_manifest(manifest: dict[str, Any], structure: bytes) -> dict[str, Any]:
    """Upgrade a `manifest` of format 1 or 2, reading the scikit-learn version from `structure`.

    Those formats have one decimal separator and one date order for the table, and no `versions`.
    """
    if manifest["format_version"] > 2:
        return manifest
    schema = dict(manifest["schema"])
    conventions = schema.pop("spellings")
    schema["forms"] = {
        name: {"way": conventions.get(kind)} for name, kind in schema["kinds"].items()
    }
    for name, kind in schema["kinds"].items():
        # These formats read a two-digit year as 1969 to 2068.
        schema["forms"][name] |= {"sizes": [1969, 2019, 2069]} if kind == "date" else {}
    schema["separator"] = ";" if conventions.get("number") == "," else ","
    match = re.search(rb'"_sklearn_version":[^}]*?"content": "\\"([\w.+]+)', structure)
    versions = {"sklearn": match[1].decode()} if match else {}
    return manifest | {"schema": schema, "versions": versions}


def migrate_node(node: dict[str, Any]) -> dict[str, Any]:
    """Return `node`, as a tuple if it is a tree that scikit-learn 1.10 cannot construct."""
    if node.get("__loader__") != "TreeNode" or len(node["__reduce__"]["args"]["content"]) > 3:
        return node
    parts = [node["__reduce__"]["args"], node["content"]]
    tuple_type = {"__module__": "builtins", "__class__": "tuple", "__loader__": "TupleNode"}
    return node | tuple_type | {"content": parts}


def migrate_final_estimator(estimator: Any, payload: bytes) -> bytes:
    """Upgrade the parameters and trees of `estimator` in place, and return `payload` upgraded."""
    trees = getattr(estimator, "estimators_", [])
    for model in (estimator, *trees):
        if type(model).__module__.startswith("sklearn."):
            model.__dict__ = type(model)().get_params(deep=False) | vars(model)
    if not trees or not isinstance(trees[0].tree_, tuple):
        return payload
    from sklearn.tree._tree import Tree

    estimator.is_categorical_ = None
    for tree in trees:
        shape, state = tree.tree_
        tree.is_categorical_, tree.tree_ = None, Tree(*shape, np.full(shape[0], -1))
        tree.tree_.__setstate__(state | {"nodes": _migrate_nodes(state["nodes"])})
    if not payload:
        return payload
    arrays = dict(np.load(io.BytesIO(payload), allow_pickle=False))
    np.savez(file := io.BytesIO(), **arrays | {"nodes": _migrate_nodes(arrays["nodes"])})
    return file.getvalue()


def _migrate_nodes(old_nodes: np.ndarray) -> np.ndarray:
    """Return `old_nodes` with the field `split_kind`: 0 for a numeric split and -1 for a leaf."""
    from sklearn.tree._tree import NODE_DTYPE

    nodes = np.zeros(len(old_nodes), NODE_DTYPE)
    nodes[list(old_nodes.dtype.names or ())] = old_nodes
    nodes["split_kind"][old_nodes["left_child"] < 0] = -1
    return nodes


def migrate_estimator(estimator: Any, version: int) -> None:
    """Add the encoder attributes that `estimator` lacks if its format `version` is 1 or 2."""
    pipelines = estimator.estimators if isinstance(estimator, Averaged) else [estimator]
    for pipeline in pipelines if version <= 2 else ():
        vars(pipeline[0]).update(kinds=None, schema_=None, rescaled_={})

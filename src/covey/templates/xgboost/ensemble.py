"""Adding clients' trees to one model, in XGBoost's JSON format."""

import json
from collections.abc import Mapping

import numpy as np
import xgboost as xgb

from covey.federated import Result

WHOLE = ("left_children", "right_children", "split_indices", "default_left")
REAL = ("split_conditions", "base_weights", "loss_changes", "sum_hessian")
UNUSED = ("categories", "categories_nodes", "categories_segments", "categories_sizes")


def empty(features: int, classes: int) -> bytes:
    # With a fixed base score, no site starts the model from its own mix of classes.
    params = {"objective": "multi:softprob", "num_class": classes, "base_score": 0.5, "nthread": 1}
    return bytes(xgb.train(params, xgb.DMatrix(np.zeros((1, features)), [0], nthread=1), 0).save_raw("json"))


def size(model: bytes) -> int:
    return len(forest_of(json.loads(model))["trees"])


def has_split(model: bytes) -> bool:
    """Whether any tree has a split. Without one, the model gives every row the same answer."""
    return any(len(tree["left_children"]) > 1 for tree in forest_of(json.loads(model))["trees"])


def extended(model: bytes, results: Mapping[int, Result]) -> tuple[bytes, dict[int, str]]:
    """The model with each client's trees, and the reason for each client whose trees were left out."""
    whole, failures = json.loads(model), {}
    forest, shape = forest_of(whole), whole["learner"]["learner_model_param"]
    for index, result in results.items():
        try:
            trees = [rebuilt(tree, int(shape["num_feature"])) for tree in forest_of(json.loads(result.value))["trees"]]
            if len(trees) != int(shape["num_class"]):
                raise ValueError("not one tree for each class")
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            failures[index] = f"a malformed booster ({str(error)[:80]!r})"
            continue
        for group, tree in enumerate(trees):
            forest["trees"].append({**tree, "id": len(forest["trees"])})
            forest["tree_info"].append(group)
        forest["iteration_indptr"].append(len(forest["trees"]))
    forest["gbtree_model_param"]["num_trees"] = str(len(forest["trees"]))
    return json.dumps(whole).encode(), failures


def forest_of(booster: dict) -> dict:
    return booster["learner"]["gradient_booster"]["model"]


def rebuilt(tree: dict, features: int) -> dict:
    """Return a checked copy of a client's tree. XGBoost trusts a model's indices, and crashes on bad ones."""
    nodes = len(tree["left_children"])
    fields = {name: np.array(tree[name], np.int32 if name in WHOLE else np.float64) for name in WHOLE + REAL}
    if not all(field.shape == (nodes,) and (abs(field) < 1e30).all() for field in fields.values()):
        raise ValueError("a tree without one finite number for each node")
    left, right, feature, default = (fields[name] for name in WHOLE)
    forks = np.flatnonzero(left != -1)
    children = np.concatenate([left[forks], right[forks]])
    is_tree = sorted([0, *children]) == list(range(nodes)) and (left[forks] > forks).all()
    if not (is_tree and (right == np.where(left == -1, -1, left + 1)).all()):
        raise ValueError("nodes that form no tree")
    if not (np.isin(feature, range(features)).all() and np.isin(default, (0, 1)).all()):
        raise ValueError("a split on no feature")
    parents = np.full(nodes, 2**31 - 1)  # which marks the root
    parents[children] = np.tile(forks, 2)
    fields |= {"parents": parents, "split_type": np.zeros(nodes, int)} | dict.fromkeys(UNUSED, np.empty(0))
    shape = {"num_deleted": "0", "num_feature": str(features), "num_nodes": str(nodes), "size_leaf_vector": "1"}
    return {name: field.tolist() for name, field in fields.items()} | {"tree_param": shape}

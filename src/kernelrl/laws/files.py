"""A policy as a JSON tree whose arrays are stored beside it; docs/file-format.md describes it."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from kernelrl import kernels
from kernelrl.checks import Array, as_discount, as_floats
from kernelrl.data.transitions import Transitions
from kernelrl.errors import InputError
from kernelrl.laws.actions import ActionSet, Component
from kernelrl.laws.evidence import Evidence
from kernelrl.laws.kernel_law import KernelLaw
from kernelrl.laws.network import Network
from kernelrl.laws.smoother import Projection, Smoother

__all__ = ["restore_law", "stored_law"]

_KERNELS = {name: getattr(kernels, name) for name in kernels.__all__ if name != "Kernel"}
_EXPERIENCE = "states", "actions", "rewards", "next_states", "terminated", "truncated", "episodes"


def stored_law(policy: KernelLaw) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and the arrays that `restore_law` takes."""
    arrays: dict[str, Array] = {}

    def describe(value: Any, place: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[place] = value
            return place
        if isinstance(value, type):
            if value not in _KERNELS.values():
                raise InputError(f"Only policies on the kernels {list(_KERNELS)} can be saved.")
            return value.__name__
        if isinstance(value, tuple):
            return [describe(item, f"{place}.{i}") for i, item in enumerate(value)]
        if is_dataclass(value) or isinstance(value, Transitions):
            names = [f.name for f in fields(value)] if is_dataclass(value) else _EXPERIENCE
            return {name: describe(getattr(value, name), f"{place}.{name}") for name in names}
        return value

    return {"policy": describe(policy, "policy")}, arrays


def restore_law(header: dict[str, Any], arrays: dict[str, Array]) -> KernelLaw:
    """Rebuild a policy. Each part checks its shapes, since compiled loops do not."""

    def numbers(place: str | None) -> Any:
        return None if place is None else as_floats(arrays[place], place)

    def stored(place: str | None) -> Any:
        return None if place is None else arrays[place]

    def projection(tree: dict[str, Any]) -> Projection:
        return Projection(**{name: numbers(place) for name, place in tree.items()})

    def smoother(tree: dict[str, Any]) -> Smoother:
        centres, table, linear = (numbers(tree[name]) for name in ("centres", "table", "linear"))
        kernel, neighbors = _KERNELS[tree["kernel"]], tree["neighbors"] and int(tree["neighbors"])
        where, quadratic = projection(tree["projection"]), numbers(tree["quadratic"])
        layers = tree.get("network")
        network = layers and Network(**{name: numbers(place) for name, place in layers.items()})
        return Smoother(kernel, where, centres, table, linear, neighbors, quadratic, network)

    tree = header["policy"]
    actions, evidence, experience = tree["action_set"], tree["evidence"], tree["experience"]
    components = (Component(arrays[c["values"]], c["continuous"]) for c in actions["components"])
    shared = {
        "names": tree["names"],
        "continuous": any(c["continuous"] for c in actions["components"]),
    }
    policy = KernelLaw(
        scores=tuple(map(smoother, tree["scores"])),
        critic=tree["critic"] and smoother(tree["critic"]),
        action_set=ActionSet(tuple(components), tuple(actions["shape"]), actions["dtype"]),
        evidence=Evidence(
            numbers(evidence["states"]),
            projection(evidence["projection"]),
            stored(evidence["rows"]),
            numbers(evidence["actions"]),
            numbers(evidence["rewards"]),
        ),
        discount=as_discount(tree["discount"]),
        names=tuple(map(str, tree["names"])),
        action_names=tuple(map(str, tree["action_names"])),
        forbid=tuple((int(position), str(text)) for position, text in tree["forbid"]),
        layout=tree["layout"],
        info=_migrated(dict(tree["info"])),
        fingerprints=stored(tree["fingerprints"]),
        experience=experience
        and Transitions(**{n: stored(p) for n, p in experience.items()}, **shared),
    )
    state = policy.evidence.states[:1]
    policy.rules.mask(state)
    policy.support(state[0])
    policy.action_set.decode(np.zeros((1, policy.action_set.width)))
    return policy


def _migrated(info: dict[str, Any]) -> dict[str, Any]:
    """Give what a fitted policy of format 1 says of itself the present names."""
    if "improves_on_log" in info:
        info.setdefault("imitates", not info["improves_on_log"])
    if "cross_fitted" in (estimate := info.get("estimate") or {}):
        estimate["in_sample"] = estimate.pop("cross_fitted")
        if estimate["value"] is None or estimate["value"] <= estimate["logged_value"]:
            info["improves_on_log"] = False  # It was decided without a look at the estimate.
    return info

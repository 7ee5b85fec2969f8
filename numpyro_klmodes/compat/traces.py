"""What NumPyro records in its messages, distributions and results without documenting it."""

from collections.abc import Callable
from typing import Any

from numpyro.distributions import MaskedDistribution

_BODIES = {"scan_wrapper": (0,), "cond_wrapper": (1, 2)}  # positions among the arguments


def wrap_bodies(msg: dict, wrap: Callable) -> None:
    """Wrap the functions of a `scan` or `cond`."""
    kind, args = msg["fn"].__name__, list(msg["args"])
    for index in _BODIES[kind]:
        args[index] = wrap(args[index])
    msg["args"] = tuple(args)


def visit_inner_sites(msg: dict, visit: Callable) -> None:
    """Show `visit` each sample site of a `scan` or `cond`, once its step is known."""
    msg["kwargs"]["substitute_stack"].append(("substitute", visit))


def restore_batch_shape(msg: dict) -> None:
    """A `scan` stacks a transformed distribution without telling it of its new axis."""
    shape = msg["value"].shape
    msg["fn"] = msg["fn"].expand(shape[: len(shape) - msg["fn"].event_dim])
    msg["intermediates"] = []


def scan_step(site: dict) -> Any:
    """The step of the `scan` that a site is in, if it is in one."""
    return site["infer"].get("_scan_current_index")


def is_in_scan(site: dict) -> bool:
    return "_scan_current_index" in site["infer"]


def is_in_control_flow(site: dict) -> bool:
    """Whether a finished site came out of a `scan` or a `cond`."""
    return bool(site.get("_control_flow_done"))


def layers_of(site: dict) -> list:
    """A site's distribution, and those that it wraps."""
    layers = [site["fn"]]
    while hasattr(layers[-1], "base_dist"):
        layers.append(layers[-1].base_dist)
    return layers


def masks_of(site: dict) -> list:
    masks = [fn._mask for fn in layers_of(site) if isinstance(fn, MaskedDistribution)]
    return [mask for mask in masks if mask is not True]


def is_stein_result(params: Any) -> bool:
    # By name, since importing numpyro.contrib.einstein is of no use to anyone else.
    return type(params).__name__ == "SteinRunResult"

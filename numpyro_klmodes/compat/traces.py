"""What NumPyro records in its messages, distributions and results without documenting it."""

from collections.abc import Callable
from typing import Any

import numpyro
from numpyro import handlers
from numpyro.distributions import MaskedDistribution

_BODIES = {"scan_wrapper": (0,), "cond_wrapper": (1, 2)}  # positions among the arguments
_REVERSE = 4  # and that of a scan's direction
_REVERSED = "_in_reversed_scan"
STACKS_BY_POSITION = numpyro.__version__.startswith("0.22.")  # later ones stack by step


def wrap_bodies(msg: dict, wrap: Callable) -> None:
    """Wrap the functions of a `scan` or `cond`, and mark their sites for `in_step_order`."""
    kind, args = msg["fn"].__name__, list(msg["args"])
    for index in _BODIES[kind]:
        args[index] = wrap(args[index])
    if STACKS_BY_POSITION and kind == "scan_wrapper" and args[_REVERSE]:
        args[0] = handlers.infer_config(args[0], lambda _: {_REVERSED: True})
    msg["args"] = tuple(args)


def visit_inner_sites(msg: dict, visit: Callable) -> None:
    """Show `visit` each sample site of a `scan` or `cond`, once its step is known."""
    wrap_bodies(msg, lambda body: body)  # for its marks
    msg["kwargs"]["substitute_stack"].append(("substitute", visit))


def restore_batch_shape(msg: dict) -> None:
    """A `scan` stacks a transformed distribution without telling it of its new axis."""
    shape = msg["value"].shape
    msg["fn"] = msg["fn"].expand(shape[: len(shape) - msg["fn"].event_dim])
    msg["intermediates"] = []


def is_in_reversed_scan(site: dict) -> bool:
    return bool(site["infer"].get(_REVERSED))


def in_step_order(site: dict, array: Any) -> Any:
    """A reversed `scan` reads a guide's values from the first on, but may stack from the last."""
    return array[::-1] if is_in_reversed_scan(site) else array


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

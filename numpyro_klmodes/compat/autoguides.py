"""The private state of NumPyro's autoguides, which their first call sets up."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import UnpackTransform
from numpyro.infer import autoguide
from numpyro.infer.initialization import init_to_feasible, init_to_uniform
from numpyro.infer.util import transform_fn


def sites_of(guide: Any) -> dict[str, tuple[int, ...]]:
    """The shape of each site's location, in the guide's own order; none before its first call."""
    return {name: jnp.shape(loc) for name, loc in getattr(guide, "_init_locs", {}).items()}


def vector_sites(guide: Any) -> list[str]:
    """Those that a guide draws together, at its `latent_site`."""
    if isinstance(guide, SiteGuide):
        return list(guide.globals)
    return list(sites_of(guide)) if isinstance(guide, autoguide.AutoContinuous) else []


def members_of(guide: Any) -> list:
    """The very list that an `AutoGuideList` holds; any other guide has none."""
    return guide._guides if isinstance(guide, autoguide.AutoGuideList) else []


def latent_site(guide: autoguide.AutoGuide) -> str:
    """The site at which a flat guide draws its vector."""
    return f"_{guide.prefix}_latent"


def use_forward_mode(guide: autoguide.AutoGuide) -> None:
    """For the gradient that checks its first start."""
    guide._forward_mode_differentiation = True


def expand_local_plate(guide: autoguide.AutoSemiDAIS, all_rows: Callable) -> None:
    """It keeps its own minibatch size."""
    name, size, _ = guide._local_plate
    guide._local_plate, guide.local_model = (name, size, size), all_rows(guide.local_model)
    guide.local_guide = guide.local_guide and all_rows(guide.local_guide)


def holds_tracers(guide: autoguide.AutoGuide) -> bool:
    """As it does after a first call under `jit` or `vmap`."""
    kept = guide.prototype_trace, getattr(guide, "_init_locs", None)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(kept))


def set_up_in_one_program(guide: Any, args: tuple, kwargs: dict) -> None:
    """Done eagerly, set-up compiles each operation of the model and its gradient, for seconds."""
    traced: dict[str, Any] = {}

    def prototype() -> list:
        handlers.seed(guide._setup_prototype, 0)(*args, **kwargs)
        traced["leaves"], traced["tree"] = jax.tree.flatten(guide.prototype_trace)
        return [leaf for leaf in traced["leaves"] if isinstance(leaf, jax.core.Tracer)]

    guide.init_loc_fn = init_to_feasible
    values = iter(jax.jit(prototype, compiler_options={"xla_backend_optimization_level": 0})())
    leaves = [next(values) if isinstance(x, jax.core.Tracer) else x for x in traced["leaves"]]
    trace = guide.prototype_trace = OrderedDict(jax.tree.unflatten(traced["tree"], leaves))
    guide.init_loc_fn = init_to_uniform

    def zeros(like: Any) -> jax.Array:
        return jax.device_put(np.zeros(like.shape, like.dtype))

    guide._init_locs = {name: zeros(loc) for name, loc in guide._init_locs.items()}
    postprocess = guide._postprocess_fn.fn
    if isinstance(postprocess, partial) and postprocess.func == transform_fn:
        transforms = {name: biject_to(trace[name]["fn"].support) for name in guide._init_locs}
        postprocess = partial(transform_fn, transforms)
    guide._postprocess_fn = handlers.seed(postprocess, 0)


def model_order(guide: autoguide.AutoContinuous) -> list[str]:
    """The order that an eager first call gives a flat guide. One under a trace sorts the sites."""
    return [name for name in guide.prototype_trace if name in guide._init_locs]


def use_order(guide: autoguide.AutoContinuous, names: list[str]) -> None:
    guide._init_locs = {name: guide._init_locs[name] for name in names}
    guide._init_latent = jnp.concatenate([jnp.ravel(loc) for loc in guide._init_locs.values()])
    unpack = partial(autoguide._unravel_dict, shape_dict=sites_of(guide))
    guide._unpack_latent = UnpackTransform(unpack, autoguide._ravel_dict_with_shape_dict)


class SiteGuide(autoguide.AutoGuide):
    """The base of an autoguide that draws site by site, after one vector for its `globals`."""

    globals: dict[str, jax.Array]
    trains = True  # off in copies that are only drawn from

    def read_model(self, starts: dict[str, jax.Array], args: tuple, kwargs: dict) -> None:
        """At the first call, with each latent site's unconstrained start."""
        raise NotImplementedError

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.read_model(self._init_locs, args, kwargs)

    def begin_call(self, *args: Any, **kwargs: Any) -> None:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)


class _PlateSizes(dict):
    """A `scan` hides its plates, and a flat guide would fail for want of their sizes."""

    def __init__(self, guide: autoguide.AutoGuide) -> None:
        self._guide = guide

    def __missing__(self, name: str) -> int:
        return self._guide._prototype_frames[name].size


class PortableGuide(autoguide.AutoContinuous):
    """The base of this package's autoguides, whose params mean the same in any new object.

    They keep their sites in the model's order, hold no traced value in a closure, and recompute
    bounds for every draw.
    """

    trains = True  # off in copies that are only drawn from

    def distribution(self, start: jax.Array) -> Any:
        """Of the flat vector, from `numpyro.param` sites that begin around `start`."""
        raise NotImplementedError

    def _get_posterior(self) -> Any:
        return self.distribution(self._init_latent)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        self._prototype_frame_full_sizes: dict = _PlateSizes(self)
        super()._setup_prototype(*args, **kwargs)
        self._prototype_frame_full_sizes = dict(self._prototype_frame_full_sizes)
        use_order(self, model_order(self))

    def begin_call(self, *args: Any, **kwargs: Any) -> Any:
        """The distribution of the flat vector, once the guide is set up."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        return self._get_posterior()

    def unpack(self, latent: jax.Array) -> dict[str, jax.Array]:
        return self._unpack_latent(latent)

    def constrain(self, latent: jax.Array, params: dict) -> dict[str, jax.Array]:
        return self._unpack_and_constrain(latent, params)

    def get_posterior(self, params: dict) -> Any:
        """The distribution of the flat, unconstrained latent vector."""
        return handlers.substitute(self._get_posterior, data=params)()

    def sample_posterior(
        self, rng_key: jax.Array, params: dict, *args: Any, sample_shape: tuple = (), **kwargs: Any
    ) -> dict[str, jax.Array]:
        return self.constrain(self.get_posterior(params).sample(rng_key, sample_shape), params)

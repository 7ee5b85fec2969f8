"""What each direction of the KL does to a Gaussian fit: exact curves, with real fits on top.

Run as ``python examples/divergence_figures.py FOLDER``. Lines come from `klm.theory`, and markers
from `klm.fit`.
"""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoNormal
from scipy.stats import norm

import numpyro_klmodes as klm
from numpyro_klmodes import theory

WEIGHT, SEPARATION, CORRELATION = 0.6, 3.2, 0.9
GREY, BLUE, GREEN, RED, BLACK = "#8c8c8c", "#0072b2", "#009e73", "#d55e00", "#222222"
MARKERS = {
    AutoNormal: {"marker": "o", "mfc": "none", "ms": 8, "ls": ""},
    AutoDiagonalNormal: {"marker": "x", "ms": 4.5, "ls": ""},
}


def fit(model, guide, **options):
    return klm.fit(jax.random.key(0), model, guide, progress_bar=False, **options)


def loc_and_scale(result):
    """AutoNormal names its params after the site, and AutoDiagonalNormal does not."""
    prefix = "x_" if isinstance(result.guide, AutoNormal) else ""
    return (np.squeeze(result.params[f"{prefix}auto_{name}"]) for name in ("loc", "scale"))


def finish(figure, path, guides=tuple(MARKERS)):
    keys = [plt.Line2D([], [], color=BLACK, label=g.__name__, **MARKERS[g]) for g in guides]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
    plt.close(figure)


def zero_forcing(path):
    """A mixture with its three fits, and both divergences against the guide's location."""
    target = WEIGHT, SEPARATION
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    x = np.linspace(-8, 8, 400)
    density = np.exp(theory.mixture_log_density(x, *target))
    left.fill_between(x, density, color=GREY, alpha=0.4, lw=0, label="posterior")
    heavy, light, _ = theory.mixture_optima(*target)
    for optimum, colour, dash, label in [
        (heavy, BLUE, "-", "reverse KL, best"),
        (light, GREEN, "-.", "reverse KL, local"),
        (theory.forward_optimum(*target), RED, "--", "forward KL"),
    ]:
        left.plot(x, norm.pdf(x, optimum.loc, optimum.scale), dash, color=colour, label=label)
    left.set(xlabel="x", ylabel="density", ylim=(0, 0.56), yticks=np.arange(5) / 10)
    left.legend(frameon=False, ncols=2, loc="upper center")

    locs = np.linspace(-7, 7, 201)
    right.plot(locs, theory.reverse_profile(locs, *target).kl, color=BLUE, label="KL(q‖p)")
    right.plot(locs, theory.forward_profile(locs, *target).kl, "--", color=RED, label="KL(p‖q)")
    for mass, label in [(WEIGHT, "−log w"), (1 - WEIGHT, "−log(1 − w)")]:
        right.axhline(-np.log(mass), color=GREY, ls=":")
        right.text(-6.9, -0.04 - np.log(mass), label, va="top")
    right.set(xlabel="mean of q", ylabel="nats, at the best sd of q", xlim=(-7, 7), ylim=(0, 2))
    right.legend(frameon=False, ncols=2, loc="upper center")

    model = klm.models.two_component_mixture(*target)
    for guide, style in MARKERS.items():
        for result in [*fit(model, guide).solutions, fit(model, guide, divergence="forward")]:
            loc, scale = loc_and_scale(result)
            forward = result.divergence == "forward"
            # The target is normalised, so a fit's reverse KL is minus its ELBO.
            kl = theory.forward_kl(loc, scale, *target) if forward else -result.elbo
            print(f"{guide.__name__} {result.divergence}: {loc=:.3f} {scale=:.3f} {kl=:.3f}")
            points = loc + scale * np.array([-1, 0, 1])
            left.plot(points, norm.pdf(points, loc, scale), color=BLACK, **style)
            right.plot(loc, kl, color=BLACK, **style)
    finish(figure, path)


def separations(path):
    """The reverse KL to an even mixture, as its components move apart."""
    figure, axes = plt.subplots(1, 4, figsize=(10, 3.2), sharey=True, layout="constrained")
    for ax, separation in zip(axes, [1.5, 2.5, 2.8, 3.5], strict=True):
        locs = np.linspace(-5, 5, 161)
        ax.plot(locs, theory.reverse_profile(locs, 0.5, separation).kl, color=BLUE)
        ax.axhline(np.log(2), color=GREY, ls=":")
        ax.set(title=f"a = {separation}", xlabel="mean of q", ylim=(0, 1.6))
        for result in fit(klm.models.two_component_mixture(0.5, separation), AutoNormal).solutions:
            loc, _ = loc_and_scale(result)
            ax.plot(loc, -result.elbo, color=BLACK, **MARKERS[AutoNormal])
    axes[0].set_ylabel("KL(q‖p), at the best sd of q")
    axes[0].text(0, 0.73, "log 2", ha="center")
    finish(figure, path, [AutoNormal])


def mean_field(path):
    """A correlated Gaussian and its two factorised fits, at Mahalanobis radius 2."""
    cov = np.array([[1, CORRELATION], [CORRELATION, 1]])
    model = klm.models.correlated_gaussian(cov)
    figure, ax = plt.subplots(figsize=(6.4, 4.6), layout="constrained")
    ax.fill(*theory.ellipse(cov), color=GREY, alpha=0.4, lw=0, label="posterior")
    for divergence, variances, colour, dash in [
        ("reverse", theory.reverse_mean_field(cov), BLUE, "-"),
        ("forward", theory.forward_mean_field(cov), RED, "--"),
    ]:
        label = f"{divergence} KL: sd {np.sqrt(variances[0]):.2f}"
        ax.plot(*theory.ellipse(np.diag(variances)), dash, color=colour, label=label)
        for guide, style in MARKERS.items():
            loc, scale = loc_and_scale(fit(model, guide, divergence=divergence))
            print(f"{guide.__name__} {divergence}: sds {scale[0]:.3f} and {scale[1]:.3f}")
            ax.plot(*theory.ellipse(np.diag(scale**2), loc)[:, :-1:30], color=BLACK, **style)
    ax.set(xlabel="x[0]", ylabel="x[1]", aspect="equal")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    finish(figure, path)


def overview(path):
    """What the audit makes of the best reverse fit to the mixture."""
    model = klm.models.two_component_mixture(WEIGHT, SEPARATION)
    comparison = klm.compare(jax.random.key(0), model, [AutoNormal], progress_bar=False)
    figure = comparison["AutoNormal"].plot()
    figure.savefig(path, dpi=100)
    plt.close(figure)


def main(folder):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (zero_forcing, separations, mean_field, overview):
        draw(folder / f"{draw.__name__}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where to write the PNG files")
    main(parser.parse_args().folder)

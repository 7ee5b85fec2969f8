"""Which optimum SVI reaches from each start, and how the best one jumps as two modes part.

Run as ``python examples/optima_figures.py FOLDER``. Lines come from `klm.theory`, and markers
from `klm.fit` with AutoNormal.
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from numpyro.infer.autoguide import AutoNormal

import numpyro_klmodes as klm
from numpyro_klmodes import theory

GREY, BLUE, GREEN, RED = "#8c8c8c", "#0072b2", "#009e73", "#d55e00"
FITTED = {"color": "#222222", "mfc": "none", "ms": 8, "ls": ""}
NARROW, WIDE = 0.1, 3.0  # the guide's sd at the start; NumPyro's default is the narrow one


def fitted(weight, separation, start, start_sd):
    """The ELBO, mean and sd that SVI reaches from one start."""
    model = klm.models.two_component_mixture(weight, separation)
    guide = partial(AutoNormal, init_scale=start_sd)
    fit = klm.fit(jax.random.key(0), model, guide, init={"x": start}, progress_bar=False)
    loc, scale = float(fit.params["x_auto_loc"]), float(fit.params["x_auto_scale"])
    print(f"a = {separation}: from N({start}, {start_sd}²) to N({loc:.3f}, {scale:.3f}²)")
    return fit.elbo, loc, scale


def save(figure, path):
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)
    plt.close(figure)


def starts(path, weight=0.6, separation=3.2):
    figure, ax = plt.subplots(figsize=(9, 3.8), layout="constrained")
    optima = theory.mixture_optima(weight, separation)
    styles = [("heavy", BLUE, "-"), ("light", GREEN, "-."), ("broad", RED, "--")]
    for optimum, (name, colour, dash) in zip(optima, styles, strict=True):
        ax.axhline(optimum.loc, color=colour, ls=dash, label=f"{name}: KL {optimum.kl:.2f}")
    for start_sd, marker, points in [
        (NARROW, "o", [-6.0, -3.0, -0.3, 0.3, 3.0, 6.0]),
        (WIDE, "s", [-4.5, -1.0, 1.0, 4.5]),
    ]:
        ends = [fitted(weight, separation, start, start_sd)[1] for start in points]
        ax.plot(points, ends, marker=marker, label=f"start sd {start_sd}", **FITTED)
    ax.set(xlabel="mean of the guide at the start", ylabel="mean of the fitted guide", ylim=(-4, 4))
    save(figure, path)


def jump(path, weight=0.5):
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    onset, critical = theory.onset_separation(weight), theory.critical_separation(weight)
    grid = np.sort(np.append(np.linspace(0.5, 4, 71), [onset + 1e-6, critical]))

    # Fold the two mirror-image side optima into one, and leave gaps where a branch does not exist.
    broad, side = np.full((2, len(grid), 2), np.nan)
    for row, separation in enumerate(grid):
        for optimum in theory.mixture_optima(weight, separation):
            branch = broad if abs(optimum.loc) < separation / 2 else side
            branch[row] = abs(optimum.loc), optimum.scale
    best = np.vstack([broad[grid <= critical], [[np.nan] * 2], side[grid >= critical]])
    best_grid = np.concatenate([grid[grid <= critical], [np.nan], grid[grid >= critical]])

    separations = [1.0, 2.0, 2.7, 2.9, 3.7]
    pairs = [(fitted(weight, a, a, NARROW), fitted(weight, a, 0.0, WIDE)) for a in separations]
    fits = np.abs([max(pair)[1:] for pair in pairs])
    for column, (ax, name) in enumerate(zip(axes, ["|mean|", "sd"], strict=True)):
        (local, _) = ax.plot(grid, np.c_[broad[:, column], side[:, column]], "--", color=GREY)
        (winner,) = ax.plot(best_grid, best[:, column], color=BLUE, lw=2.2)
        line = ax.axvline(critical, color=RED, ls=":")
        (markers,) = ax.plot(separations, fits[:, column], marker="o", **FITTED)
        ax.set(xlabel="separation a", ylabel=f"{name} of the guide")
    winner.set_label("best optimum")
    local.set_label("local optimum")
    line.set_label(f"a = {critical:.3f}")
    markers.set_label("AutoNormal: the better of a narrow and a wide start")
    save(figure, path)


def main(folder):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (starts, jump):
        draw(folder / f"{draw.__name__}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where to write the PNG files")
    main(parser.parse_args().folder)

"""The figures show the report's own numbers, whatever those are."""

import importlib
import sys
from dataclasses import replace

import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.text import Text
from numpyro.infer.autoguide import AutoDelta, AutoNormal
from scipy import stats

import numpyro_klmodes as klm
from numpyro_klmodes import plots
from numpyro_klmodes.plots import _density
from numpyro_klmodes.render.summary import worst_rows

from ..helpers import SEED, compare

GUIDE, SITE = r"_$\broken$", r"$\broken_1$"  # neither is valid mathtext

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "error::RuntimeWarning",
    "ignore:Error reading persistent compilation cache",  # another worker is writing the entry
)


def model():
    mixing = dist.Categorical(jnp.array([0.7, 0.3]))
    x = numpyro.sample(SITE, dist.MixtureSameFamily(mixing, dist.Normal(jnp.array([4.0, -4.0]))))
    numpyro.sample("b", dist.Normal(jnp.array([10.0, 20.0]), 1).to_event(1))
    numpyro.deterministic("constant", jnp.array(3.0))
    numpyro.deterministic("undefined", jnp.sqrt(x - 4))


@pytest.fixture(scope="module")
def comparison():
    guides = {GUIDE: AutoNormal, "point": AutoDelta}
    return compare(model, guides)


@pytest.fixture(scope="module")
def report(comparison):
    return comparison[GUIDE]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def row_names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def texts(figure):
    figure.draw_without_rendering()
    return [text.get_text() for text in figure.findobj(Text) if text.get_visible()]


def marks(ax, marker="o"):
    """The x of each marker, by its row."""
    lines = (line for line in ax.lines if line.get_marker() == marker)
    return {round(y): x for line in lines for x, y in line.get_xydata()}


def tagged(ax, gid):
    return next(artist for artist in ax.get_children() if artist.get_gid() == gid)


def with_rows(report, count):
    rng = np.random.default_rng(SEED)
    table = report.variance.loc[["b[0]"] * count].assign(sd_ratio=rng.uniform(0.3, 1, count))
    table.index = [f"the_random_effect_of_each_school_district[{i}]" for i in range(count)]
    draws = {side: {"v": rng.normal(size=(2, 50, count))} for side in ("guide", "reference")}
    return replace(report, variance=table, _samples=draws)


@pytest.mark.parametrize(
    ("plot", "column", "band"),
    [(plots.sd_ratios, "sd_ratio", (0.85, 1.25)), (plots.mean_shifts, "mean_shift", (-0.2, 0.2))],
)
def test_rows_are_the_tables_worst_first(report, plot, column, band):
    ax, rows = plot(report), worst_rows(report)
    assert row_names(ax) == list(rows.index)
    assert ax.yaxis_inverted()
    assert marks(ax) == {y: value for y, value in enumerate(rows[column]) if np.isfinite(value)}
    assert [text.get_text() for text in ax.texts] == ["n/a"]
    shaded = tagged(ax, "tolerance")
    corners = shaded.get_patch_transform().transform(shaded.get_path().vertices)[:, 0]
    assert (corners.min(), corners.max()) == pytest.approx(band)
    (low, _), (high, _) = tagged(ax, "errors").get_segments()[0]
    assert high - low == pytest.approx(4 * rows[f"{column}_se"].iloc[0], rel=0.01)


def test_heavy_tailed_rows_show_their_width(report):
    table = report.variance.assign(heavy_tailed=True, width_ratio=0.5)
    ax = plots.sd_ratios(replace(report, variance=table))
    assert set(marks(ax).values()) == {0.5}
    assert "95% widths" in ax.get_xlabel()


def test_a_point_mass_is_off_the_scale_and_has_no_kl(comparison):
    ax = plots.sd_ratios(comparison["point"], "b")
    assert marks(ax, "<") == dict.fromkeys([0, 1], ax.get_xlim()[0])
    assert [text.get_text() for text in ax.texts] == ["0", "0"]
    assert plots.kl_causes(comparison["point"]).texts[0].get_text().startswith("Not available")


def test_thousands_of_rows_share_a_strip(report):
    big = with_rows(report, 5000)
    ax = plots.sd_ratios(big, max_rows=10)
    assert len(set(row_names(ax))) == 11
    assert row_names(ax)[-1] == "4,990 more"
    drawn = [*marks(ax).values(), *tagged(ax, "rest").get_xdata()]
    assert sorted(drawn) == sorted(big.variance["sd_ratio"])


def test_mode_bars_are_the_masses(comparison, report):
    posterior, *guides = plots.mode_masses(comparison).containers
    assert list(posterior.datavalues) == list(report.modes["posterior_mass"])
    for bars, own in zip(guides, comparison.values(), strict=True):
        assert list(bars.datavalues) == list(own.modes["guide_mass"])
    assert guides[0][0].get_hatch() != guides[1][0].get_hatch()


def test_the_guides_mode_is_shown_among_forty(report):
    modes = report.modes.iloc[[0] * 40].reset_index(drop=True)
    modes = modes.assign(posterior_mass=np.arange(40, 0, -1) / 820, guide_mass=np.eye(40)[33])
    ax = plots.mode_masses(replace(report, modes=modes), max_modes=3)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "1", "33", "37\nmore"]
    assert [bars.datavalues.sum() for bars in ax.containers] == pytest.approx([1, 1])


def test_kl_bars_are_the_causes(report):
    ax = plots.kl_causes(report)
    drawn = dict(zip(row_names(ax), ax.containers[0].datavalues, strict=True))
    assert drawn == {name: getattr(report.kl, name) for name in drawn}
    assert drawn.pop("total") == pytest.approx(sum(drawn.values()))


def test_an_infinite_kl_is_written_out(comparison, report):
    infinite = replace(report, kl=klm.KL(np.inf, 0.0))
    assert plots.kl_causes(infinite).texts[0].get_text().startswith("Infinite")
    both = klm.Comparison({"a": report, "b": infinite}, comparison.fits)
    assert "∞" in texts(plots.kl_causes(both).figure)


def test_optima_bars_count_the_starts(comparison):
    fit = comparison.fits[GUIDE]
    assert [bar.get_width() for bar in plots.optima(fit).patches] == list(fit.optima["starts"])
    cut = plots.optima(fit, max_optima=1)
    assert sum(bar.get_width() for bar in cut.patches) == fit.optima["starts"].sum()
    assert SITE in row_names(cut)[0]


def test_a_site_named_like_a_column_of_the_optima(comparison):
    fit = comparison.fits[GUIDE]
    clashing = replace(fit, optima=fit.optima.rename(columns={SITE: "starts"}))
    assert [bar.get_width() for bar in plots.optima(clashing).patches] == list(fit.optima["starts"])


def test_marginals_draw_the_row_they_name(report):
    for ax, mean in zip(plots.marginals(report, ["b[1]", "b[0]"]), [20, 10], strict=True):
        x, density = tagged(ax, "guide").get_data()
        assert density == pytest.approx(stats.norm.pdf(x, mean), abs=0.04)


def test_pair_contours_enclose_half_and_nine_tenths(report):
    ax = plots.pair(report, ["b[0]", "b[1]"])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b[0]", "b[1]")
    points = report._samples["guide"]["b"].reshape(-1, 2)
    shares = [path.contains_points(points).mean() for path in ax.collections[-1].get_paths()]
    assert shares == pytest.approx([0.9, 0.5], abs=0.03)


def test_smoothing_keeps_a_light_mode_and_a_thin_ridge_but_no_long_tail():
    rng = np.random.default_rng(SEED)
    x = rng.normal(size=10_000)
    assert _density.visible_range(x + 50 * (np.arange(len(x)) < 300))[1] > 50
    assert _density.visible_range(np.abs(rng.standard_cauchy(10_000)))[1] < 30
    mesh, heights, levels = _density.surface(np.array([x, x + 0.01 * x[::-1]]), [0.9])
    assert np.abs(mesh[1] - mesh[0])[heights > levels[0]].max() < 0.03


def test_every_overview_draws_and_leaves_rcparams_alone(comparison, report):
    before = dict(matplotlib.rcParams)
    for result in (comparison, report, report.reference, comparison.fits[GUIDE]):
        shown = texts(result.plot())  # which raises if a name is read as mathtext
        assert str(result).splitlines()[0] in shown
        assert any(SITE in text for text in shown)
    assert dict(matplotlib.rcParams) == before


def test_the_legend_names_each_guide_with_its_verdict(comparison):
    assert {f"{GUIDE}: unreliable", "point: unreliable"} <= set(
        texts(comparison.plot(var_names="b"))
    )


@pytest.mark.parametrize("count", [1, 5000])
def test_the_overview_keeps_its_panels_on_the_page(report, count):
    figure = with_rows(report, count).plot()
    figure.draw_without_rendering()
    assert figure.get_figheight() < 11
    for ax in figure.axes:
        box = ax.get_tightbbox()
        assert figure.bbox.padded(1).contains(*box.min)
        assert figure.bbox.padded(1).contains(*box.max)
        assert ax.bbox.width > 1.3 * figure.dpi


def test_a_report_without_reference_draws(report):
    unknown = report.variance.select_dtypes(float).columns.drop(["guide_mean", "guide_sd"])
    local = replace(
        report,
        variance=report.variance.assign(**dict.fromkeys(unknown, np.nan)),
        modes=report.modes.assign(posterior_mass=np.nan, posterior_mass_se=np.nan),
        kl=klm.KL(),
        reference=replace(report.reference, method="local", samples={}),
        _samples={**report._samples, "reference": {}},
    )
    assert "posterior" not in texts(local.plot())
    assert texts(local.reference.plot())


def test_rows_with_one_label_stay_apart(report):
    twins = replace(report, variance=report.variance.set_axis(pd.Index(["same"] * 5)))
    assert marks(plots.sd_ratios(twins)) == marks(plots.sd_ratios(report))


def test_panels_draw_on_the_axes_given(comparison, report):
    figure, axes = plt.subplots(8)
    for plot, ax in zip(
        [plots.sd_ratios, plots.mean_shifts, plots.mode_masses, plots.kl_causes, plots.pair],
        axes,
        strict=False,
    ):
        assert plot(report, ax=ax) is ax
    assert plots.losses(comparison.fits[GUIDE], ax=axes[5]) is axes[5]
    assert list(plots.marginals(report, ax=axes[6:])) == list(axes[6:])
    assert plt.get_fignums() == [figure.number]


def test_bad_arguments_are_named_and_leave_no_figure(comparison, report):
    for error, message, call in [
        (ValueError, "'nope', which is no site", lambda: report.plot(var_names="nope")),
        (ValueError, "`max_rows` must be", lambda: plots.sd_ratios(report, max_rows=0)),
        (ValueError, "needs two rows", lambda: plots.pair(report, "b[0]")),
        (TypeError, "takes a Report", lambda: plots.kl_causes(comparison.fits[GUIDE])),
        (TypeError, "has no guide", lambda: plots.sd_ratios(report.reference)),
        (TypeError, "takes a Fit", lambda: plots.optima(report)),
        (TypeError, "ax must be", lambda: plots.mode_masses(report, ax=[])),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not plt.get_fignums()


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    monkeypatch.delitem(sys.modules, "numpyro_klmodes.plots")
    with pytest.raises(ImportError, match=r"numpyro-klmodes\[plots\]"):
        importlib.import_module("numpyro_klmodes.plots")

"""Every example and every Python block of the manual runs, and shows what it says it does."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import numpyro_klmodes as klm
from numpyro_klmodes.reference.problems import CUT_OFF, IMPROPER

from .helpers import SEED

ROOT = Path(__file__).parent.parent
SHOWS = {
    "quickstart": ["missed_mode", "Optimum 1, AutoDiagonalNormal", "Mean-field theory predicts"],
    "regression": ["AutoNormal: unreliable", "beta[gnp]", ": trustworthy"],
    "guides_side_by_side": ["AutoLowRankMultivariateNormal", "AutoNormal: trustworthy"],
    "aliased_period": ["missed_mode"],
    "label_switching": ["trustworthy up to relabelling"],
    "minibatch": ["unreliable", "local (no MCMC)"],
}
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


def run(source, path, variables):
    """With its keys moved by the suite's seed, since what it shows must not be one key's luck."""
    source = re.sub(r"(random\.key\()(\d+)", lambda key: f"{key[1]}{int(key[2]) + SEED}", source)
    exec(compile(source, path, "exec"), variables)
    return variables


def example(name):
    path = ROOT / "examples" / f"{name}.py"
    return run(path.read_text("utf-8"), path, {"__name__": name})


@pytest.mark.parametrize("name", SHOWS)
def test_example(name, capsys):
    variables = example(name)
    printed = capsys.readouterr().out
    assert [text for text in SHOWS[name] if text not in printed] == []
    if name == "aliased_period":
        assert variables["report"].khat < 0.7


def test_example_of_a_users_test():
    assert example("test_my_guide")["test_the_guide_can_be_trusted"]() is None


@pytest.mark.parametrize("name", ["divergence_figures", "optima_figures"])
def test_figures_are_those_of_the_manual(name, tmp_path, monkeypatch):
    fit, fits = klm.fit, {}

    def fit_each_kind_once(key, model, guide, **options):  # the markers' places are not checked
        kind = type(model), getattr(guide, "func", guide), options.get("divergence")
        if kind not in fits:
            fits[kind] = fit(key, model, guide, **options)
        return fits[kind]

    monkeypatch.setattr(klm, "fit", fit_each_kind_once)
    example(name)["main"](tmp_path)
    drawn = {path.name for path in tmp_path.glob("*.png")}
    assert drawn
    assert drawn <= {path.name for path in ROOT.glob("docs/figures/*.png")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        run(block, page.name, variables)
    plt.close("all")
    assert any(isinstance(v, klm.Report | klm.Fit | klm.Comparison) for v in variables.values())


def test_api_page_is_current():
    assert (ROOT / "docs/api.md").read_text("utf-8") == runpy.run_path(
        str(ROOT / "docs/make_api.py")
    )["page"]()


def test_the_manual_lists_exactly_the_findings():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("numpyro_klmodes/**/*.py"))
    found = re.findall(r'(?:Finding|Fault)\(\s*"(\w+)"|\("(too_\w+)"', source)
    codes = {code for pair in found for code in pair} | {IMPROPER.code, CUT_OFF.code}
    table = (ROOT / "docs/report.md").read_text("utf-8").split("## Findings")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert set(listed) == codes - {"", "problem"}

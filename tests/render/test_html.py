"""The notebook display says what the text says, as inert and bounded HTML."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal

import numpyro_klmodes as klm
from numpyro_klmodes.render.summary import worst_rows

from ..helpers import compare

SITE, GUIDE = "<script>a()</script>", '<img src="x">unreliable&'
LONG = '" onclick="a()" ' + "long" * 20
TAGS = "div style p b br span table thead tbody tr th td details summary"


def model():
    x = numpyro.sample(SITE, dist.Normal())
    numpyro.sample(LONG, dist.Normal(x, 0.5))


@pytest.fixture(scope="module")
def results():
    comparison = compare(model, {GUIDE: AutoNormal})
    report, fit = comparison[GUIDE], comparison.fits[GUIDE]
    return {
        "comparison": comparison,
        "report": report,
        "fit": fit,
        "repaired": replace(fit, report=report),
        "reference": report.reference,
    }


def parsed(result):
    """As XML, which also proves that every tag is closed."""
    return ElementTree.fromstring(result._repr_html_().replace("<br>", "<br/>"))


def text_of(element):
    return "".join(element.itertext())


def cells(table):
    return [[text_of(cell) for cell in row] for row in table.iter("tr")]


@pytest.mark.parametrize("kind", ["comparison", "report", "fit", "repaired", "reference"])
def test_names_stay_text(results, kind):
    root = parsed(results[kind])
    assert {element.tag for element in root.iter()} <= set(TAGS.split())
    assert {name for element in root.iter() for name in element.attrib} <= {"class", "title"}
    assert SITE in text_of(root)
    assert text_of(root.find("p")) == str(results[kind]).splitlines()[0]
    assert "mathjax_ignore" in root.get("class")
    assert root.findall("details")


def test_the_table_has_the_reports_numbers(results):
    head, *body = cells(parsed(results["report"]).find("div/table"))
    rows = worst_rows(results["report"])
    shown = [float(row[head.index("sd_ratio")]) for row in body]
    assert shown == pytest.approx(list(rows["sd_ratio"]), abs=1e-3)
    assert [row[-1] for row in body] == list(rows["verdict"])


def test_a_cut_name_is_whole_in_its_tooltip(results):
    assert LONG in [cell.get("title") for cell in parsed(results["report"]).iter("th")]


def test_styles_are_scoped_and_suit_any_theme(results):
    css = parsed(results["report"]).find("style").text
    selectors = [s.strip() for group in re.findall(r"([^{}]+)\{", css) for s in group.split(",")]
    assert all(selector.startswith(".klm-result") for selector in selectors)
    assert set(re.findall(r"[{;]color:([^;}]+)", css)) == {"inherit"}
    assert {len(colour) for colour in re.findall(r"#(\w+)", css)} <= {4, 8}  # all have an alpha


def test_size_is_bounded(results):
    report = results["report"]
    table = report.variance.iloc[[0] * 5000].set_axis([f"{'v' * 5000}[{i}]" for i in range(5000)])
    big = replace(report, variance=table, _samples={"guide": {"v": np.zeros((1, 1, 5000))}})
    assert len(big._repr_html_()) < 60_000
    assert "The first 40 of 5,000 rows." in text_of(parsed(big))
    names = [str(index) for index in range(60)]
    many = klm.Comparison(dict.fromkeys(names, report), dict.fromkeys(names, results["fit"]))
    assert len(many._repr_html_()) < 80_000


def test_what_is_missing_is_a_dash_with_its_reason(results):
    report = replace(
        results["report"],
        variance=results["report"].variance.assign(sd_ratio=np.nan),
        kl=klm.KL(),
        unavailable={"elbo": "<none>"},
    )
    head, first, _ = cells(parsed(report).find("div/table"))
    assert first[head.index("sd_ratio")] == "–"
    assert "elbo is not available: <none>." in text_of(parsed(report))

"""References and fits that the tests of several folders share, so that each is made once."""

import pytest

from .cases import BROAD, HEAVY, LIGHT, TWO_MODES, two_sites
from .helpers import audit, compare, reference, regression, regression_data


@pytest.fixture(scope="session")
def two_sites_reference():
    return reference(two_sites)


@pytest.fixture(scope="session")
def regression_reference():
    return reference(regression, model_args=regression_data())


@pytest.fixture(scope="session")
def two_mode_comparison():
    return compare(TWO_MODES)


@pytest.fixture(scope="session")
def two_mode_reports(two_mode_comparison):
    """The report of each exact optimum."""
    guide = two_mode_comparison.fits["AutoNormal"].guide
    return {
        optimum: audit(
            TWO_MODES,
            guide,
            {"x_auto_loc": optimum.loc, "x_auto_scale": optimum.scale},
            reference=two_mode_comparison["AutoNormal"].reference,
        )
        for optimum in (HEAVY, LIGHT, BROAD)
    }

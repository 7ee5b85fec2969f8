"""The exact theory, against closed forms, adaptive quadrature and brute-force search."""

import math
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats
from scipy.special import expit

from numpyro_klmodes import theory

from ..helpers import SEED

HARD_MIXTURES = [(0.6, 3.2), (0.5, 0.0), (0.5, 50.0), (1e-6, 3.0), (1e-6, 50.0), (1 - 1e-6, 8.0)]


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


def random_mixtures(rng, count):
    """Weights from 1e-6 to 1 − 1e-6, half of them moderate, and separations from 0.1 to 50."""
    weights = expit(rng.uniform(-1, 1, count) * rng.choice([1.5, 13.8], count))
    return zip(weights, np.exp(rng.uniform(np.log(0.1), np.log(50), count)), strict=True)


def random_covariances(rng, count, decades=1.0):
    for dim in rng.integers(1, 9, count):
        root = np.linalg.qr(rng.normal(size=(dim, dim))).Q * 10 ** rng.uniform(-decades, 0, dim)
        root *= 10 ** rng.uniform(-decades, decades, (dim, 1))
        yield root @ root.T


def correlated(rho):
    return np.array([[1, rho], [rho, 1]])


def log_normal(x, m, s):
    return -(((x - m) / s) ** 2) / 2 - math.log(s * math.sqrt(2 * math.pi))


def log_mixture(x, w, a):
    return np.logaddexp(math.log(w) + log_normal(x, a, 1), math.log1p(-w) + log_normal(x, -a, 1))


def adaptive_integral(f, m, s, a):
    reach = np.array([-12, -3, 0, 3, 12])
    edges = np.unique([m + s * reach, a + reach, -a + reach, reach / (1 + a)])
    return sum(
        integrate.quad(f, low, high, epsabs=1e-13, epsrel=1e-11)[0] for low, high in pairwise(edges)
    )


def plain_reverse_kl(m, s, w, a):
    """By the trapezoid rule, which is accurate while a·s is under about 30."""
    z = np.linspace(-8, 8, 1601)
    log_ratio = log_normal(z, 0, 1) - math.log(s) - log_mixture(m + s * z, w, a)
    return np.trapezoid(np.exp(log_normal(z, 0, 1)) * log_ratio, z)


def brute_force_optima(w, a):
    """Descend from many starts, and return the distinct ends as (kl, m, s), best first."""
    found = []
    for m in a * np.array([-1, -0.5, -0.05, 0.25, 0.5, 1]):
        for s in (1, 1 + 0.7 * a):
            fit = optimize.minimize(
                lambda v: plain_reverse_kl(v[0], np.exp(v[1]), w, a),
                [m, np.log(s)],
                jac="3-point",
                options={"gtol": 1e-8},
            )
            end = np.array([fit.fun, fit.x[0], np.exp(fit.x[1])])
            if not any(np.allclose(end, other, atol=1e-3) for other in found):
                found.append(end)
    return np.array(sorted(found, key=lambda end: (round(end[0], 9), -end[1])))


class TestDivergencesToTheMixture:
    @pytest.mark.parametrize(("w", "a"), HARD_MIXTURES)
    def test_both_kls_match_adaptive_quadrature(self, w, a):
        for m, s in [(a, 1.0), (-a, 1.0), (0.0, 0.05), (0.3, 1 + a), (-2.0, 200.0), (a + 4, 3.0)]:

            def reverse(x, m=m, s=s):
                return np.exp(log_normal(x, m, s)) * (log_normal(x, m, s) - log_mixture(x, w, a))

            def forward(x, m=m, s=s):
                return np.exp(log_mixture(x, w, a)) * (log_mixture(x, w, a) - log_normal(x, m, s))

            for function, integrand in [(theory.reverse_kl, reverse), (theory.forward_kl, forward)]:
                expected = adaptive_integral(integrand, m, s, a)
                assert function(m, s, w, a) == pytest.approx(expected, rel=1e-9, abs=1e-12)

    @pytest.mark.parametrize(("w", "a"), HARD_MIXTURES)
    @pytest.mark.parametrize("alpha", [0.01, 0.5, 0.99])
    def test_renyi_matches_a_dense_grid(self, w, a, alpha):
        # Includes a q in the empty valley, where the integrand peaks far from both q and p.
        x = np.linspace(-150, 150, 60_001)
        for m, s in [(a, 1.0), (0.0, 1.0), (0.3, 0.1), (-2.0, 40.0)]:
            log_f = alpha * log_normal(x, m, s) + (1 - alpha) * log_mixture(x, w, a)
            log_integral = log_f.max() + np.log(np.trapezoid(np.exp(log_f - log_f.max()), x))
            assert theory.renyi_divergence(m, s, w, a, alpha) == pytest.approx(
                log_integral / (alpha - 1), rel=1e-9, abs=1e-11
            )

    def test_renyi_ends_at_the_two_kls(self):
        fit = (0.4, 1.7, 0.6, 3.2)
        assert theory.renyi_divergence(*fit, 1) == theory.reverse_kl(*fit)
        assert_allclose(theory.renyi_divergence(*fit, 1 - 1e-7), theory.reverse_kl(*fit), 1e-5)
        assert_allclose(theory.renyi_divergence(*fit, 1e-7) / 1e-7, theory.forward_kl(*fit), 1e-5)

    def test_renyi_rises_with_alpha(self, rng):
        for w, a in random_mixtures(rng, 50):
            m, s = rng.normal(0, a, 5), np.exp(rng.normal(0, 1, 5))
            values = [theory.renyi_divergence(m, s, w, a, alpha) for alpha in (0.1, 0.5, 0.9, 1)]
            assert np.all(np.diff(values, axis=0) > 0)

    def test_the_elbo_is_below_the_log_evidence_by_the_reverse_kl(self, rng):
        for w, a in random_mixtures(rng, 50):
            m, s, log_evidence = rng.normal(0, a), np.exp(rng.normal()), rng.normal()
            x = rng.normal(m, s, 20_000)
            terms = log_evidence + theory.mixture_log_density(x, w, a) - log_normal(x, m, s)
            gap = theory.reverse_kl(m, s, w, a)
            assert gap > 0
            assert terms.mean() + gap == pytest.approx(log_evidence, abs=5 * stats.sem(terms))

    @pytest.mark.parametrize(
        "function",
        [theory.reverse_kl, theory.forward_kl, lambda *fit: theory.renyi_divergence(*fit, 0.3)],
    )
    def test_arrays_broadcast(self, function):
        m, s = np.array([[-1.0], [2.0]]), np.array([0.5, 1.0, 4.0])
        expected = [[function(one, scale, 0.6, 3.2) for scale in s] for one in m[:, 0]]
        assert_allclose(function(m, s, 0.6, 3.2), expected)
        assert isinstance(function(0, 1, 0.6, 3.2), float)
        assert function([], 1, 0.6, 3.2).shape == (0,)


class TestOptima:
    def test_the_known_table(self):
        expected = [[3.1938, 1.0101, 0.5091], [-3.1902, 1.0153, 0.9136], [0.5013, 2.8433, 1.0189]]
        found = [(o.loc, o.scale, o.kl) for o in theory.mixture_optima(0.6, 3.2)]
        assert_allclose(found, expected, rtol=0, atol=5e-5)

    @pytest.mark.parametrize("w", [0.5, 0.62, 0.3, 0.9, 1e-6])
    @pytest.mark.parametrize("a", [0.5, 2.2, 2.6, 4.5])
    def test_optima_match_brute_force(self, w, a):
        found = [(o.kl, o.loc, o.scale) for o in theory.mixture_optima(w, a)]
        assert_allclose(found, brute_force_optima(w, a), atol=1e-5)

    @pytest.mark.parametrize("w", [0.6, 1 - 1e-6])
    def test_distant_components_are_fitted_exactly(self, w):
        expected = [(50, 1, -np.log(w)), (-50, 1, -np.log1p(-w))]
        assert_allclose(theory.mixture_optima(w, 50), expected, rtol=1e-8)

    def test_a_weight_of_one_in_a_million(self):
        expected = [(-50, 1, -np.log1p(-1e-6)), (50, 1, np.log(1e6))]
        assert_allclose(theory.mixture_optima(1e-6, 50), expected, rtol=1e-8)

    @pytest.mark.parametrize("a", [50, 1e6])
    def test_the_centred_optimum_survives_any_separation(self, a):
        # For large a, log p is −(|x| − a)²/2 less a constant, so s² − a·s·√(2/π) = 1.
        half = a / np.sqrt(2 * np.pi)
        right, left, broad = theory.mixture_optima(0.5, a)
        assert_allclose([right, left], [(a, 1, np.log(2)), (-a, 1, np.log(2))])
        assert broad.loc == pytest.approx(0, abs=1e-12 * a)
        assert broad.scale == pytest.approx(half + np.hypot(half, 1), rel=1e-6)

    @pytest.mark.parametrize("a", [0, 1e-300, 1e-7, 1e-3])
    def test_a_nearly_gaussian_target_is_matched(self, a):
        (only,) = theory.mixture_optima(0.3, a)
        assert_allclose(only, (-0.4 * a, np.sqrt(1 + 0.84 * a**2), 0), rtol=1e-6, atol=1e-14)

    def test_the_known_separations(self):
        assert 2.40 < theory.onset_separation() < 2.45
        assert theory.critical_separation() == pytest.approx(2.8001, abs=5e-5)

    @pytest.mark.parametrize("w", [0.5, 0.4, 0.7])
    def test_the_best_fit_jumps_at_the_critical_separation(self, w):
        a = theory.critical_separation(w)
        (_, before, wide), (_, after, narrow) = (
            brute_force_optima(w, a + step)[0] for step in (-1e-4, 1e-4)
        )
        assert abs(after) - abs(before) > 0.5
        assert wide - narrow > 0.3

    @pytest.mark.parametrize("w", [0.5, 0.65, 0.1, 1e-6])
    def test_an_optimum_appears_at_the_onset(self, w):
        a = theory.onset_separation(w)
        before, after = (theory.mixture_optima(w, a + step) for step in (-1e-6, 1e-6))
        assert len(after) - len(before) == (2 if w == 0.5 else 1)
        # Newborn, it is barely a minimum: the Hessian of an independent KL is nearly singular.
        m, s, _ = max(after)
        step = 1e-3
        around = [-step, 0, step]
        kl = np.array([[plain_reverse_kl(m + i, s + j, w, a) for j in around] for i in around])
        cross = (kl[2, 2] + kl[0, 0] - kl[0, 2] - kl[2, 0]) / 4
        hessian = [[np.diff(kl[:, 1], 2)[0], cross], [cross, np.diff(kl[1], 2)[0]]]
        assert np.linalg.eigvalsh(hessian)[0] / step**2 == pytest.approx(0, abs=0.02)
        assert_allclose([kl[2, 1] - kl[0, 1], kl[1, 2] - kl[1, 0]], 0, atol=1e-4 * step)

    def test_a_lopsided_mixture_has_no_jump(self):
        best = [theory.mixture_optima(0.8, a)[0].loc for a in np.arange(1.5, 3, 0.05)]
        assert np.max(np.diff(best)) < 0.25
        for function in (theory.critical_separation, theory.onset_separation):
            with pytest.raises(ValueError, match=r"`weight` = 0\.8.*smoothly"):
                function(0.8)

    @pytest.mark.parametrize(("w", "a"), HARD_MIXTURES)
    def test_the_forward_optimum_matches_moments(self, w, a):
        m, s, kl = theory.forward_optimum(w, a)
        moments = [
            adaptive_integral(lambda x, k=k: (x - m) ** k * np.exp(log_mixture(x, w, a)), 0, 1, a)
            for k in (1, 2)
        ]
        assert_allclose(moments, [0, s**2], atol=1e-9)
        nearby = theory.forward_kl(
            m + np.array([-1, 1, 0, 0]) / 100, s * np.exp([0, 0, -0.01, 0.01]), w, a
        )
        assert np.all(nearby > kl)


class TestProfiles:
    @pytest.mark.parametrize(("w", "a"), [*HARD_MIXTURES, (0.5, 2.5), (0.5, 5.0)])
    @pytest.mark.parametrize(
        ("profile", "kl"),
        [(theory.reverse_profile, theory.reverse_kl), (theory.forward_profile, theory.forward_kl)],
    )
    def test_no_scale_beats_the_profile(self, profile, kl, w, a):
        loc = np.linspace(-1.2, 1.2, 25) * (a + 1)
        best = profile(loc, w, a)
        assert_allclose(kl(loc, best.scale, w, a), best.kl)
        for scales in (np.geomspace(0.3, 300, 100)[:, None], best.scale * [[0.9999], [1.0001]]):
            assert np.all(kl(loc, scales, w, a) >= best.kl - 1e-12)

    def test_the_reverse_profile_passes_through_the_optima(self):
        optima = np.transpose(theory.mixture_optima(0.6, 3.2))
        assert_allclose(theory.reverse_profile(optima[0], 0.6, 3.2), optima)

    def test_shapes_follow_loc(self):
        assert theory.reverse_profile(np.zeros((2, 3)), 0.5, 2).kl.shape == (2, 3)
        assert np.shape(theory.reverse_profile(0.0, 0.5, 2).scale) == ()


class TestBounds:
    def test_the_cost_of_one_component(self, rng):
        for w, a in random_mixtures(rng, 300):
            overlap, bound = theory.component_overlap(w, a), theory.component_overlap_bound(w, a)
            assert_allclose(bound, np.sqrt((1 - w) / w) * np.exp(-(a**2) / 2), atol=1e-300)
            assert 0 <= overlap <= bound
            assert theory.reverse_kl(a, 1, w, a) == pytest.approx(-np.log(w) - overlap, abs=1e-12)

    @pytest.mark.parametrize(("w", "a"), [(0.5, 10.0), (1e-6, 25.0)])
    def test_a_tiny_overlap_keeps_its_digits(self, w, a):
        x = np.linspace(-5, 5, 20_001)
        odds = (1 - w) / w * np.exp(-2 * a * x)
        expected = np.trapezoid(stats.norm.pdf(x, a) * np.log1p(odds), x)
        assert_allclose(theory.component_overlap(w, a), expected, rtol=1e-9)

    def test_the_forward_cost_of_one_component(self, rng):
        for w, a in random_mixtures(rng, 300):
            bound = theory.component_forward_kl_bound(w, a)
            assert bound == pytest.approx(2 * (1 - w) * a**2 - np.log1p(4 * w * (1 - w) * a**2) / 2)
            assert theory.forward_kl(a, 1, w, a) >= bound - 1e-12

    def test_the_reverse_cost_of_matching_moments(self, rng):
        for w, _ in random_mixtures(rng, 30):
            c, d, a = 2 * w - 1, 2 * np.sqrt(w * (1 - w)), 1e7
            z = np.linspace(-10, 10, 40_001)
            expected = np.trapezoid(stats.norm.pdf(z) * (np.abs(c + d * z) - 1) ** 2, z) / 2
            rate = theory.moment_matched_kl_rate(w)
            assert_allclose(rate, expected, rtol=1e-6)
            m, s, _ = theory.forward_optimum(w, a)
            assert_allclose(theory.reverse_kl(m, s, w, a) / a**2, rate, rtol=1e-6)

    def test_the_default_fit_bounds_imply_the_known_ones(self):
        low, high, offset = theory.reverse_fit_bounds()
        assert 0.09 <= low < 1 < high <= 151
        assert 0 < offset <= 12.6

    @pytest.mark.parametrize("max_kl", [0.05, np.log(2), 5.0])
    def test_every_close_fit_is_within_the_bounds(self, rng, max_kl):
        low, high, offset = theory.reverse_fit_bounds(max_kl)
        checked = 0
        for w, a in random_mixtures(rng, 100):
            width = rng.choice([0.2, 1, 5], 150)
            m = rng.choice([-a, a], 150) + width * rng.normal(size=150)
            s = np.exp(width * rng.normal(size=150))
            close = theory.reverse_kl(m, s, w, a) <= max_kl
            assert np.all((low <= s[close] ** 2) & (s[close] ** 2 <= high))
            assert np.all(np.abs(np.abs(m[close]) - a) <= offset)
            checked += close.sum()
        assert checked > 500

    def test_the_global_optimum_is_within_log_2_and_no_fit_beats_it(self, rng):
        low, high, offset = theory.reverse_fit_bounds()
        for w, a in random_mixtures(rng, 30):
            m, s, kl = theory.mixture_optima(w, a)[0]
            assert kl <= -np.log(max(w, 1 - w)) + 1e-12
            assert low <= s**2 <= high
            assert abs(abs(m) - a) <= offset
            assert kl <= theory.reverse_profile(np.linspace(-a, a, 15), w, a).kl.min() + 1e-12


class TestGaussians:
    def test_kl_matches_entropy_and_cross_entropy(self, rng):
        for cov_p in random_covariances(rng, 30):
            dim = len(cov_p)
            cov_q, (mean_q, mean_p) = np.cov(rng.normal(size=(dim, 20))), rng.normal(size=(2, dim))
            q, p = (
                stats.multivariate_normal(mean_q, cov_q),
                stats.multivariate_normal(mean_p, cov_p),
            )
            cross = np.trace(np.linalg.solve(cov_p, np.atleast_2d(cov_q))) / 2 - p.logpdf(mean_q)
            assert_allclose(theory.gaussian_kl(mean_q, cov_q, mean_p, cov_p), cross - q.entropy())

    @pytest.mark.parametrize("alpha", [0.1, 0.5, 0.9])
    def test_renyi_matches_a_grid(self, alpha):
        q, p = ([1, -0.5], np.diag([0.5, 2])), ([0, 0.3], correlated(0.8))
        x = np.moveaxis(np.mgrid[-12:12:0.1, -12:12:0.1], 0, -1)
        log_q, log_p = (stats.multivariate_normal(*one).logpdf(x) for one in (q, p))
        integral = np.sum(np.exp(alpha * log_q + (1 - alpha) * log_p)) * 0.1**2
        assert_allclose(theory.gaussian_renyi(*q, *p, alpha), np.log(integral) / (alpha - 1))
        assert_allclose(theory.gaussian_renyi(*q, *p, 1 - 1e-12), theory.gaussian_kl(*q, *p))

    @pytest.mark.parametrize("rho", [0, 0.5, -0.9, 1 - 1e-8])
    def test_two_dimensions(self, rho):
        cov = correlated(rho)
        assert_allclose(theory.reverse_mean_field(cov), 1 - rho**2)
        assert_allclose(theory.forward_mean_field(cov), 1)
        assert_allclose(theory.renyi_mean_field(cov, 0.5), np.sqrt(1 - rho**2))
        assert_allclose(theory.mean_field_kl(cov), -np.log(1 - rho**2) / 2)

    @pytest.mark.parametrize(("alpha", "variance"), [(0.25, 0.751), (0.5, 0.436), (0.9, 0.208)])
    def test_the_known_renyi_variances(self, alpha, variance):
        assert_allclose(theory.renyi_mean_field(correlated(0.9), alpha), variance, atol=5e-4)

    def test_conditional_variances_are_below_marginal_ones(self, rng):
        for cov in random_covariances(rng, 200):
            reverse, forward = theory.reverse_mean_field(cov), theory.forward_mean_field(cov)
            assert_allclose(reverse, 1 / np.diag(np.linalg.inv(cov)))
            assert_allclose(forward, np.diag(cov))
            assert np.all(reverse <= forward * (1 + 1e-12))
            log_det = np.linalg.slogdet(cov).logabsdet
            assert np.log(reverse).sum() - 1e-12 <= log_det <= np.log(forward).sum() + 1e-12
            assert_allclose(
                theory.mean_field_kl(cov), (log_det - np.log(reverse).sum()) / 2, atol=1e-12
            )

    @pytest.mark.parametrize(
        ("solve", "divergence"),
        [
            (theory.reverse_mean_field, lambda q, p: theory.gaussian_kl(*q, *p)),
            (theory.forward_mean_field, lambda q, p: theory.gaussian_kl(*p, *q)),
            (
                lambda cov: theory.renyi_mean_field(cov, 0.3),
                lambda q, p: theory.gaussian_renyi(*q, *p, 0.3),
            ),
        ],
    )
    def test_each_solution_minimises_its_divergence(self, rng, solve, divergence):
        for cov in random_covariances(rng, 30):
            v = solve(cov)
            best = divergence((0, np.diag(v)), (0, cov))
            for size in (1e-3, 1e-2, 1):
                nudge = size * rng.normal(size=len(v))
                assert divergence((0, np.diag(v * np.exp(nudge))), (0, cov)) >= best
                assert divergence((nudge, np.diag(v)), (0, cov)) >= best

    def test_no_product_of_other_factors_does_better(self, rng):
        families = [
            stats.laplace(),
            stats.logistic(),
            stats.t(30),
            stats.uniform(),
            stats.gamma(50),
        ]
        unit_entropies = [factor.entropy() - np.log(factor.std()) for factor in families]
        for cov in random_covariances(rng, 200):
            v = theory.reverse_mean_field(cov) * np.exp(rng.normal(0, 0.1, len(cov)))
            entropy = np.sum(rng.choice(unit_entropies, len(cov)) + np.log(v) / 2)
            cross = (v @ np.diag(np.linalg.inv(cov)) + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2
            assert cross - entropy > theory.mean_field_kl(cov)

    def test_renyi_fits_lie_between_the_two_kl_fits(self, rng):
        for cov in random_covariances(rng, 50, decades=2):
            reverse, forward = theory.reverse_mean_field(cov), theory.forward_mean_field(cov)
            for alpha, limit in [
                (0, forward),
                (1e-12, forward),
                (1 - 1e-12, reverse),
                (1, reverse),
            ]:
                assert_allclose(theory.renyi_mean_field(cov, alpha), limit)
            alpha = rng.uniform()
            v = theory.renyi_mean_field(cov, alpha)
            blend = np.diag(alpha / v) + (1 - alpha) * np.linalg.inv(cov)
            assert_allclose(v, np.diag(np.linalg.inv(blend)))
            assert np.all((reverse * (1 - 1e-12) <= v) & (v <= forward * (1 + 1e-12)))

    def test_ellipse(self):
        cov, mean = np.array([[2, 0.9], [0.9, 1]]), np.array([1.0, -2.0])
        gaps = theory.ellipse(cov, mean) - mean[:, None]
        assert_allclose(np.sum(gaps * np.linalg.solve(cov, gaps), axis=0), 4)
        assert_allclose(gaps[:, 0], gaps[:, -1])
        assert_allclose(gaps.max(axis=1), 2 * np.sqrt(np.diag(cov)), rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "args", "name"),
    [
        (theory.mixture_optima, (0, 1), "weight"),
        (theory.mixture_optima, ([0.5, 0.6], 1), "weight"),
        (theory.mixture_optima, (0.5, -1), "separation"),
        (theory.mixture_optima, (0.5, np.inf), "separation"),
        (theory.critical_separation, (np.nan,), "weight"),
        (theory.onset_separation, (1,), "weight"),
        (theory.moment_matched_kl_rate, ("half",), "weight"),
        (theory.reverse_kl, (0, [1, 0], 0.5, 1), "scale"),
        (theory.forward_kl, ([0, 1], [1, 2, 3], 0.5, 1), "loc"),
        (theory.reverse_profile, (np.nan, 0.5, 1), "loc"),
        (theory.renyi_divergence, (0, 1, 0.5, 1, 0), "alpha"),
        (theory.reverse_fit_bounds, (-1,), "max_kl"),
        (theory.renyi_mean_field, (np.eye(2), 1.5), "alpha"),
        (theory.reverse_mean_field, ([1, 2],), "cov"),
        (theory.forward_mean_field, (correlated(1.1),), "cov"),
        (theory.mean_field_kl, ([[1, 0.5], [0, 1]],), "cov"),
        (theory.gaussian_kl, (0, np.eye(2), 0, np.eye(3)), "cov_q"),
        (theory.gaussian_kl, (0, np.eye(2), [0, 0, 0], np.eye(2)), "mean_p"),
        (theory.ellipse, (np.eye(3),), "cov"),
        (theory.ellipse, (np.eye(2), 0, -1), "radius"),
    ],
)
def test_bad_arguments_are_named(function, args, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        function(*args)

import numpy as np
import pandas as pd

from qlib_film.stats.regression import compute_residuals


def test_categories_equal_one_dummy_each():
    generator = np.random.default_rng(0)
    values, exposures = generator.standard_normal(60), generator.standard_normal((60, 2))
    categories = generator.choice([3.0, 7.0, 50.0, np.nan], 60)
    design = np.column_stack([exposures, pd.get_dummies(categories, dummy_na=True)])
    expected = values - design @ np.linalg.lstsq(design, values)[0]
    np.testing.assert_allclose(compute_residuals(values, exposures, categories), expected, atol=1e-12)


def test_a_missing_value_does_not_affect_the_others():
    residuals = compute_residuals(np.array([1, np.nan, 2, 6]), np.empty((4, 0)))
    np.testing.assert_allclose(residuals, [-2, np.nan, -1, 3])


def test_an_exact_fit_leaves_exact_zeros():
    exposures = np.random.default_rng(0).standard_normal((50, 2))
    assert not compute_residuals(exposures @ [0.3, 0.7] + 5, exposures).any()

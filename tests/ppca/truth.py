"""Tables, and what dense textbook formulas say of them."""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.stats import multivariate_normal


def table(samples=300, features=12, rank=3, noise=0.3, seed=0):
    random = np.random.default_rng(seed)
    signal = (
        random.standard_normal((samples, rank))
        * np.arange(rank, 0, -1)
        @ random.standard_normal((rank, features))
    )
    return signal + noise * random.standard_normal((samples, features)) + random.uniform(-5, 5, features)


def with_gaps(values, share=0.2, seed=1):
    return np.where(np.random.default_rng(seed).random(values.shape) < share, np.nan, values)


def smooth(shape, length, seed):
    fields = gaussian_filter(
        np.random.default_rng(seed).standard_normal(shape), (0, length, length), mode="wrap"
    )
    return fields / fields.std()


def under_clouds(cube, share=0.5, seed=9):
    clouds = smooth(cube.shape, 6, seed)
    return np.where(clouds < np.quantile(clouds, share), np.nan, cube)


def assert_is_the_svd_fit(model, values, rtol=1e-9, axes_atol=1e-7):
    values, count = np.asarray(values, float), model.n_components_
    _, singular_values, axes = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    eigenvalues, axes = singular_values**2 / len(values), axes[:count]
    axes *= np.sign(axes[np.arange(count), np.abs(axes).argmax(axis=1)])[:, None]
    np.testing.assert_allclose(model.explained_variance_, eigenvalues[:count], rtol=rtol)
    np.testing.assert_allclose(
        model.noise_variance_, eigenvalues[count:].sum() / (values.shape[1] - count), rtol=rtol
    )
    np.testing.assert_allclose(model.components_, axes, atol=axes_atol)
    np.testing.assert_allclose(model.mean_, values.mean(axis=0), rtol=1e-12, atol=1e-12)


def covariance(model):
    return model.loadings_ @ model.loadings_.T + np.eye(len(model.mean_)) * model.noise_variance_


def log_likelihoods(mean, full_covariance, rows):
    def of(row, seen):
        return multivariate_normal(mean[seen], full_covariance[np.ix_(seen, seen)]).logpdf(row[seen])

    return np.array(
        [of(row, seen) if seen.any() else 0 for row, seen in zip(rows, ~np.isnan(rows), strict=True)]
    )

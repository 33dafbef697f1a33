import io
import json
from itertools import pairwise
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from matplotlib.colors import to_hex
from PIL import Image

from distmmf import PPCA, InputError, batch_mmf, hierarchy, plot
from distmmf.plot import canvas, fit, matrices
from tests.graph.examples import AWKWARD, graph_of, members, random_graph
from tests.mmf.random_mmf import symmetric


def names_on(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def texts_of(drawn):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        drawn.get_figure(root=True).savefig(file := io.BytesIO(), format="svg")
    return {text.text for text in ElementTree.fromstring(file.getvalue()).findall(".//{*}text")}


@pytest.mark.parametrize(("size", "last_level"), [(12, None), (300, None), (300, 100)])
def test_the_picture_shows_true_tuples_under_legible_names(size, last_level):
    f = random_graph(size)
    figure = plot.graph(f, last_level)
    ax = figure.axes[-1]
    rows = [int(name.split()[0]) for name in names_on(ax)]
    dots, rings = (np.ma.compress_rows(marks.get_offsets()).astype(int) for marks in ax.collections[-2:])
    assert rings[-1, 0] == (last_level or f.levels - 1)
    assert len(rings) >= min(f.levels, 12)
    for level, height in rings:
        assert rows[height] == f.tuples[level, 0]
        assert tuple(rows[place] for place in dots[dots[:, 0] == level, 1]) == members(f)[level]
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert not any(upper.overlaps(lower) for upper, lower in pairwise(boxes))


def test_a_summary_counts_each_row_in_one_group():
    f = batch_mmf(symmetric(100), 2, search="correlation")
    assert sum(int(name.split()[1].strip("()")) for name in names_on(plot.graph(f).axes[-1])) == 100


def test_labels_stay_text_in_every_figure():
    f = random_graph(8, labels=AWKWARD)
    points = pd.DataFrame(symmetric(8), AWKWARD)
    flow = plot.flow({AWKWARD[1]: f, AWKWARD[2]: f})
    for drawn in plot.graph(f), plot.matrix(f), plot.scores(points[0]), plot.latent(points), flow:
        assert set(AWKWARD[:4]) <= texts_of(drawn)
    large = random_graph(60)
    assert f"{AWKWARD[1]} → b" in texts_of(plot.flow({AWKWARD[1]: large, "b": large}))


@pytest.mark.parametrize("size", [12, 300])
def test_the_error_curve_ends_at_the_relative_error(size):
    f = random_graph(size, first_level=5)
    assert plot.errors(f).lines[-1].get_ydata()[-1] == pytest.approx(f.relative_error)


@pytest.mark.parametrize("kind", ["approximation", "array", "triangle", "sparse", "zarr on workers"])
def test_the_matrix_is_shown_as_block_means(kind, monkeypatch, tmp_path, request):
    monkeypatch.setattr(matrices, "PIXELS", 40)
    f, matrix, options = random_graph(600), symmetric(600), {}
    source = scipy.sparse.csr_array(matrix) if kind == "sparse" else matrix
    if kind == "approximation":
        source, matrix = None, f.to_dense()
    elif kind == "triangle":
        source, options = np.tril(matrix), {"symmetrize": True}
    elif kind == "zarr on workers":
        source = zarr.create_array(tmp_path / "m.zarr", data=matrix.astype("f4"), chunks=(100, 100))
        options = {"client": request.getfixturevalue("client")}
    order = hierarchy(f).order
    expected = matrix[np.ix_(order, order)].reshape(40, 15, 40, 15).mean(axis=(1, 3))
    np.testing.assert_allclose(plot.matrix(f, source, **options).images[0].get_array(), expected, atol=1e-6)


def test_the_highest_scores_come_first():
    values = np.random.default_rng(0).random(1000)
    ax = plot.scores(values)
    assert names_on(ax) == [str(row) for row in np.argsort(-values)[: fit.HIGHEST_SCORES]]
    assert ax.patches[0].get_width() == values.max()


def test_a_flow_marks_the_shared_tuples_on_matched_rows():
    first = graph_of(4, [[0, 1], [2, 3]], labels=list("abcd"))
    second = graph_of(4, [[1, 2], [3, 2]], labels=list("dcba"))
    left, right = plot.flow({"first": first, "second": second}).axes
    assert [to_hex(colour) for colour in right.collections[2].get_colors()] == [canvas.BLUE, canvas.ORANGE]
    assert [names_on(left)[int(height)] for _, height in left.collections[-1].get_offsets()] == ["a", "c"]


def test_spectrum_and_latent_space():
    table = np.random.default_rng(0).normal(size=(6000, 6)) * [5, 3, 1, 1, 1, 1]
    model = PPCA(2).fit(table)
    kept, discarded, noise = (line.get_ydata() for line in plot.spectrum(model).lines)
    np.testing.assert_allclose(np.r_[kept, discarded], np.linalg.eigvalsh(np.cov(table.T, ddof=0))[::-1])
    assert noise[0] == pytest.approx(discarded.mean())
    coordinates = model.transform(table)
    assert plot.latent(coordinates).collections[0].get_array().sum() == 6000
    np.testing.assert_array_equal(
        plot.latent(coordinates[:99]).collections[0].get_offsets(), coordinates[:99]
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("size", "core_size"), [(1, 1), (5, 2), (60, 60), (60, 59)])
def test_zero_matrices_and_graphs_without_levels_are_drawn(size, core_size):
    f = batch_mmf(np.zeros((size, size)), 2, core_size)
    for drawn in plot.graph(f), plot.errors(f):
        assert canvas.caption(f) in texts_of(drawn)
    assert not plot.matrix(f).images[0].get_array().any()
    assert len(plot.flow({"a": f, "b": f}).axes) == 2


def test_bad_input_is_named():
    f = random_graph(8)
    for draw, message in [
        (lambda: plot.graph(f, 5), "no level 5"),
        (lambda: plot.matrix(f, np.eye(9)), "has 9 rows"),
        (lambda: plot.matrix(f, np.full((8, 8), np.nan)), "NaN or infinity"),
        (lambda: plot.flow({"alone": f}), "two or more"),
        (lambda: plot.scores(np.eye(2)), "one score for each row"),
        (lambda: plot.latent(np.eye(3), color=[1, 2]), "n colours"),
    ]:
        with pytest.raises(InputError, match=message):
            draw()


def test_the_command_draws_and_refuses(tmp_path, run_cli):
    mmf, ppca, source, out = (tmp_path / name for name in ("f.mmf", "p.ppca", "m.npy", "out.png"))
    np.save(source, symmetric(12))
    random_graph(12).save(mmf)
    PPCA(2).fit(symmetric(12)).save(ppca)
    pictures = set()
    for store, kind, options in [
        (mmf, "graph", []),
        (mmf, "flow", ["--then", mmf]),
        (mmf, "scores", ["--kind", "scores", "--source", source]),
        (ppca, "latent", ["--kind", "latent", "--source", source]),
    ]:
        assert (
            json.loads(run_cli("plot", store, out, *options, "--overwrite", "--json").stdout)["kind"] == kind
        )
        pictures.add(Image.open(out).tobytes())
    assert len(pictures) == 4
    assert "--overwrite" in run_cli("plot", mmf, out, code=2).stderr
    assert "needs --source" in run_cli("plot", mmf, tmp_path / "new.svg", "--kind", "scores", code=2).stderr
    assert (
        "spectrum or latent" in run_cli("plot", ppca, tmp_path / "new.svg", "--kind", "graph", code=2).stderr
    )


def test_categories_colour_rows_by_their_labels():
    f = random_graph(8, labels=list("abcdefgh"))
    kinds = pd.Series(["=x", "$y"] * 4, list("abcdefgh")).iloc[::-1]
    figure = plot.graph(f, color=kinds)
    colours = {name.get_text(): to_hex(name.get_color()) for name in figure.axes[0].get_yticklabels()}
    assert colours["a"] == colours["c"] == colours["g"] != colours["b"] == colours["h"]
    ax = plot.matrix(f, color=kinds)
    assert [to_hex(pixel) for pixel in ax.child_axes[0].images[0].get_array()[0]] == [
        colours[name] for name in names_on(ax)
    ]
    latent = plot.latent(pd.DataFrame(symmetric(8), list("abcdefgh")), color=kinds)
    large = plot.graph(random_graph(300), color=["=x", "$y", None] * 100)
    for drawn in figure, ax, latent, large:
        assert {"=x", "$y"} <= texts_of(drawn)


def test_the_matrix_outlines_its_clusters_and_clips_nothing():
    f = random_graph(100)
    ax = plot.matrix(f, symmetric(100) + 1000 * np.eye(100), clusters=4)
    assert [patch.get_width() for patch in ax.patches] == np.bincount(hierarchy(f).clusters(4)).tolist()
    image = ax.images[0]
    assert image.norm.vmin <= image.get_array().min() < 1000 < image.get_array().max() <= image.norm.vmax


def test_components_are_maps_or_loadings_with_their_shares():
    values = np.random.default_rng(0).normal(size=(40, 4, 5))
    grid = PPCA(3, sample_dim="time").fit(xr.DataArray(values, dims=("time", "lat", "lon")))
    ax = plot.components(grid).axes[1]
    np.testing.assert_array_equal(ax.collections[0].get_array(), grid.components_[1])
    assert f"{grid.explained_variance_ratio_[1]:.1%}" in ax.get_title()
    table = pd.DataFrame(values[:, 0], columns=list("vwxyz"))
    model = PPCA(2).fit(table)
    figure = plot.components(model)
    assert [bar.get_height() for bar in figure.axes[0].patches] == np.asarray(model.components_)[0].tolist()
    assert set("vwxyz") <= texts_of(figure)
    assert (
        f"{model.explained_variance_ratio_[1]:.1%}"
        in plot.latent(model.transform(table), model=model).get_ylabel()
    )

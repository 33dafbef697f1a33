"""The first things that a user tries. CI also runs these on the oldest and the newest dependencies."""

import re
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S):
        exec(code, names)
    return names


def test_the_guide_runs_and_gives_right_answers(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    names = run_examples("docs/guide.md")
    matrix = names["matrix"].read(slice(None), slice(None))
    np.testing.assert_allclose(names["y"], matrix.sum(axis=1), rtol=0.01)
    np.testing.assert_allclose(matrix @ names["vectors"], names["vectors"] * names["values"], atol=1e-4)
    assert names["f"].shape == matrix.shape
    assert np.abs(names["filled"] - names["images"]).mean() < 1


def test_the_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("README.md")["c"].relative_error <= 1e-3


def test_commands_stream_their_outputs_on_workers(tmp_path, run_cli):
    table = pd.DataFrame(np.random.default_rng(0).standard_normal((60, 4)), columns=list("abcd"))
    table.to_csv(tmp_path / "t.csv", index=False)
    run_cli("convert", "t.csv", "t.zarr", cwd=tmp_path)
    outputs = "--imputed", "filled.nc", "--latent", "latent.zarr", "--variance", "variance.parquet"
    run_cli("ppca", "t.zarr", "model.zarr", "-q", 2, *outputs, "--workers", 1, cwd=tmp_path)
    np.testing.assert_allclose(xr.load_dataset(tmp_path / "filled.nc")["imputed"], table)
    assert xr.open_zarr(tmp_path / "latent.zarr", consolidated=False)["latent"].shape == (60, 2)
    assert not pd.read_parquet(tmp_path / "variance.parquet").to_numpy().any()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"

import pytest


@pytest.fixture(params=["at once", "in pieces"])
def saved(request, tmp_path, monkeypatch):
    """Saves a text, to be read as small files are or, in many small pieces, as large ones are."""
    if request.param == "in pieces":
        monkeypatch.setattr("distmmf.sources.readers.text.delimited.PASSAGE_CHARACTERS", 40)
        monkeypatch.setattr("distmmf.sources.readers.text.tables.IN_MEMORY_BYTES", 0)

    def save(text, name="data.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return save

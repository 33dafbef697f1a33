"""What text and Parquet files share when the workers read them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from distmmf.errors import ChangedInputError
from distmmf.sources.protocol import digest
from distmmf.sources.readers.failures import reading
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.raw import file_fingerprint
from distmmf.sources.streams import Streamed


class StreamedFile(Streamed):
    """One file, which must stay as it was when its rows were counted."""

    def __init__(self, file: InputFile, *choices: object) -> None:
        """`choices` are all that decides, beside the file, what the entries are."""
        self.name, self._file, self._choices = file.name, file, digest(*choices)
        self._mark = file.place.mark()

    def strips(self, rows: slice, columns: np.ndarray) -> Iterator[np.ndarray]:
        with reading(self.name):
            if not self.is_in_reach():
                raise ChangedInputError(
                    f"{self.name} has changed since it was opened; run again once it is complete"
                )
            for top, strip in self._decode(rows, columns):
                yield strip[max(rows.start - top, 0) : rows.stop - top]
                if top + len(strip) >= rows.stop:
                    return

    @abstractmethod
    def _decode(self, rows: slice, columns: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Strips that cover these rows, each with the number of its first row."""

    def is_in_reach(self) -> bool:
        return self._file.place.mark()[:2] == self._mark[:2]

    def fingerprint(self) -> str:
        return digest(self._choices, file_fingerprint(self._file))

"""Results as versioned Zarr stores."""

from distmmf.store.contents import Contents
from distmmf.store.generations import read_store, write_store
from distmmf.store.secrets import redact
from distmmf.store.lazy import LazyArray, StoredArray

__all__ = ["Contents", "LazyArray", "StoredArray", "read_store", "redact", "write_store"]

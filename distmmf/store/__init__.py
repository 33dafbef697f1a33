"""Results as versioned Zarr stores."""

from distmmf.store.contents import Contents
from distmmf.store.generations import read_store, write_store
from distmmf.store.lazy import LazyArray, StoredArray
from distmmf.store.secrets import redact

__all__ = ["Contents", "LazyArray", "StoredArray", "read_store", "redact", "write_store"]

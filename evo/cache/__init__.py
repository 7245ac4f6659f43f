"""The cache on disk: downloads, compiled code and optimised graphs, all of which can be rebuilt.

An entry is the folder `v1/KIND/KEY`, with a manifest of its files' checksums. Beside it,
`KEY.partial` is the entry while it is being built or removed. Two file locks guard an entry:

- The write lock, on `KEY.lock`, is exclusive. It is held to build the entry or to remove it.
- The read lock, on the manifest, is shared by all who have the entry open. To remove the entry, a
  process takes the write lock and then this one exclusively, and waits for neither.

The system releases both when a process dies, so a crash leaves nothing locked.
"""

from evo.cache.checksums import checksum, digest, recorded_checksum
from evo.cache.entries import entry, find, has, private_entry, scratch_folder
from evo.cache.keys import key_of
from evo.cache.leases import Lease
from evo.cache.locations import FORMAT_VERSION, root, writable_root
from evo.cache.records import read_record, write_record

__all__ = [
    "FORMAT_VERSION",
    "Lease",
    "checksum",
    "digest",
    "entry",
    "find",
    "has",
    "key_of",
    "private_entry",
    "read_record",
    "recorded_checksum",
    "root",
    "scratch_folder",
    "writable_root",
    "write_record",
]

"""Rows on disk: shards, codecs, the manifest and the lock. Nothing here knows about episodes."""

"""Rows in files: shards, codecs, maps, the lock and the background writer. Nothing here knows about steps."""

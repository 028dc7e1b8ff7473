"""Rows in files: storage, shards, patches, codecs, heaps and the background writer. Nothing here knows about steps."""

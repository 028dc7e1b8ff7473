"""Speed, disk and memory of mmreplay beside its peers. Run with ``make bench``."""

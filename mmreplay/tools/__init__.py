"""Jobs on a whole store: describing, checking and rewriting it."""

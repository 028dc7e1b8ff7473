"""An open store: what it holds, how steps are appended to it, and how it is committed and recovered."""

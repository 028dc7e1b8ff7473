"""An open store: its steps and frames, how they are appended, and how they are committed."""

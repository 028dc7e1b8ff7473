"""A field's statistics, how they drift, and what looks wrong. It sees arrays, not stores."""

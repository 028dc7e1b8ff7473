"""Wide fields whose values change: the field, the rows that it holds back, and when it collects its garbage."""

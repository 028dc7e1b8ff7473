"""What people are told about a store: statistics, findings, summaries for notebooks, and the HTML page."""

"""What the process gives a store to work with: threads, forks, signals and memory, and the limits on them."""

"""What a store keeps in RAM about its steps: ids, links, episodes and priority sums. No I/O."""

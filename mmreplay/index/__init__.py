"""What a store keeps in RAM about its steps: ids, links, episodes and the sum tree. No I/O."""

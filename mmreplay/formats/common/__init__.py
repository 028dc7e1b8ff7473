"""What the formats share: lazy arrays, containers, names, and the two layouts (flat, and by episode)."""

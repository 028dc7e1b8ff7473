"""Other projects' files: one module for each format, and the two calls that move steps to and from them."""

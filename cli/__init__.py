"""The mmreplay command."""

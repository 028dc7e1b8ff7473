"""Choosing ids, which never looks at data, and assembling batches from ids, which never chooses."""

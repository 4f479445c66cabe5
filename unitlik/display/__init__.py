"""Pictures, text and HTML. They arrange what the parts above have computed, and estimate nothing."""

"""Pictures, text and HTML. They compute nothing."""

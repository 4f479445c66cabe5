"""The objects that users hold. They are thin: each method calls on the parts below."""

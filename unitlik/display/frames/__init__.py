"""The tidy frames behind the pictures: which curves, labels and ranges to show of what the checks have computed."""

"""The scan: whether the focus differs along the columns of the data."""

"""The effect within each group, and the test that the groups share one."""

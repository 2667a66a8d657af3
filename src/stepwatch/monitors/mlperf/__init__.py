"""The files of an MLPerf Training submission."""
